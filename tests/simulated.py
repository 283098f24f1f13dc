"""An accelerator called "sim", whose tensors keep their values on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's or with those of another of its devices,
and each read by the host is a sync, which it counts. A bad index kills it.

torch takes one such back end in a process,
and for good, so call `install` only in a child.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
syncs = Counter()
"""By the name of the thread that has waited."""
_MAY_MIX = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_)
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select)
_kept = []
faults = []
"""As on CUDA, an index that is out of range leaves one, after which every operator fails."""
_ASSERTING = ("out of bounds", "out of range", "should be between 0 and 1", "Class values must")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        form = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, **form, dtype=host.dtype, device=device
        )
        tensor.host = host
        return tensor

    def __init__(self, host, device):
        pass

    def __repr__(self):
        return f"OnDevice({self.host}, {self.device})"

    def __tensor_flatten__(self):  # With this, `Module.to` keeps a parameter the same object.
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, size, stride):
        return OnDevice(parts["host"], device)

    def __reduce_ex__(self, protocol):
        kind = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else None
        return _rebuild, (self.detach().cpu(), self.device, kind, self.requires_grad)

    def __deepcopy__(self, memo):
        kind = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else None
        return memo.setdefault(
            id(self), _rebuild(self.detach(), self.device, kind, self.requires_grad)
        )

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator.overloadpacket
        if faults:
            raise RuntimeError("device-side assert triggered")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        places = {each.device for each in tensors if each.ndim or not each.is_cpu}
        if len(places) > 1 and name not in _MAY_MIX:
            raise RuntimeError(
                f"{operator} expected one device, and got {sorted(map(str, places))}"
            )
        device = _with_a_number(
            kwargs.get("device") or next(t for t in tensors if not t.is_cpu).device
        )
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        comes_home = device.type == "cpu" or (name is aten.copy_ and args[0].is_cpu)
        if name in _READS or (comes_home and name in (aten.copy_, aten._to_copy)):
            syncs[threading.current_thread().name] += 1
        own = {id(each.host): each for each in tensors if isinstance(each, cls)}
        args, kwargs = tree_map(
            lambda each: each.host if isinstance(each, cls) else each, (args, kwargs)
        )
        try:
            result = operator(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            faults.extend(each for each in _ASSERTING if each in str(error))
            raise
        is_in_place = operator._schema.is_mutable

        def wrap(host):
            if comes_home or not isinstance(host, torch.Tensor):
                return host
            return own[id(host)] if is_in_place and id(host) in own else cls(host, device)

        return tree_map(wrap, result)


def _rebuild(values, device, kind, requires_grad):
    tensor = values.to(device, copy=True)
    return tensor.requires_grad_(requires_grad) if kind is None else kind(tensor, requires_grad)


def _with_a_number(device):
    return device if device.type == "cpu" or device.index is not None else torch.device("sim", 0)


class Stream:
    """It computes nothing, and notes what it has been asked to wait for."""

    made = []  # noqa: RUF012
    current = threading.local()

    def __init__(self, device=None):
        self.waited = Counter()
        self.made.append(self)

    def wait_stream(self, other):
        self.waited["stream"] += 1

    def wait_event(self, event):
        self.waited["event"] += 1

    def record_event(self):
        return self

    def synchronize(self):
        self.waited["host"] += 1


def _stream_functions():
    default = Stream()

    @contextmanager
    def stream(chosen):
        before, Stream.current.stream = getattr(Stream.current, "stream", default), chosen
        try:
            yield
        finally:
            Stream.current.stream = before

    OnDevice.record_stream = lambda tensor, stream: None
    return {
        "Stream": Stream,
        "stream": stream,
        "current_stream": lambda device=None: getattr(Stream.current, "stream", default),
    }


def install(streams=False):
    """Without `streams` it is like Apple's back end, and with them like CUDA."""
    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        **_stream_functions() if streams else {},
    )
    backend_registration._setup_privateuseone_for_python_backend("sim", backend)

    def empty(size, dtype=None, layout=None, device=None, pin_memory=None, memory_format=None):
        host = torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format)
        return OnDevice(host, _with_a_number(device))

    def empty_strided(size, stride, dtype=None, layout=None, device=None, pin_memory=None):
        host = torch.empty_strided(size, stride, dtype=dtype, device="cpu")
        return OnDevice(host, _with_a_number(device))

    def copy_from(source, target, non_blocking=False):
        getattr(target, "host", target).copy_(getattr(source, "host", source))
        return target

    def arange(*limits, **options):
        return torch.arange(*limits, dtype=options.get("dtype")).to(options["device"])

    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    for overload in ("arange", "arange.start", "arange.start_step"):
        library.impl(overload, arange, "PrivateUse1")
    _kept.append(library)
