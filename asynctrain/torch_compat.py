"""Private names of torch, each behind a function, so that a new version changes only this file."""

import copy
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.overrides import has_torch_function_unary

# Storage.


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that shares memory with `tensor` until either is written to, if there can be one."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def is_unwritten_copy(tensor: Tensor) -> bool:
    """Whether it has been on either side of a `copy_on_write`, and not been written to since."""
    try:
        return bool(vars(torch._C)["_is_cow_tensor"](tensor))
    except RuntimeError:  # It takes no subclass.
        return False


def address_of(tensor: Tensor) -> int:
    """Where its storage lies. `data_ptr` would end the sharing of a copy on write."""
    return int(vars(torch._C)["_data_address"](tensor))


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors in the process use `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # The argument is the other user.


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of."""
    return getattr(tensor, "_base", None)


def count_writes(tensor: Tensor) -> int:
    """Rises with each change in place, except for those that are made through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor from inference mode has no count.
        return 0


# Modules and their parameters.

TorchCriterion, BatchNorm = nn.modules.loss._Loss, nn.modules.batchnorm._NormBase


_GRADIENT_HOOKS = {
    "register_hook": "_backward_hooks",
    "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks",
}


def gradient_hooks(tensor: Tensor) -> list[tuple[str, Callable[..., Any]]]:
    """The hooks on a tensor, each with the name of the method that registers such a hook."""
    return [
        (method, hook)
        for method, attribute in _GRADIENT_HOOKS.items()
        for hook in (getattr(tensor, attribute, None) or {}).values()
    ]


def remember_gradient_hooks(tensor: Tensor) -> Callable[[], None]:
    """Return what gives the tensor just the hooks that it has now."""
    before = {name: dict(getattr(tensor, name, None) or {}) for name in _GRADIENT_HOOKS.values()}

    def restore() -> None:
        for name, hooks in before.items():
            if (now := getattr(tensor, name, None)) is not None:
                now.clear()
                now.update(hooks)

    return restore


def add_gradient_hooks(tensor: Tensor, hooks: list[tuple[str, Callable[..., Any]]]) -> None:
    """Register what `gradient_hooks` gave. A hook outlasts the freezing of its parameter."""
    for method, hook in hooks:
        requires_grad = tensor.requires_grad
        getattr(tensor.requires_grad_(), method)(hook)
        tensor.requires_grad_(requires_grad)


def live_members(module: nn.Module) -> list[Collection[object]]:
    """Views that change when the module gains or loses a submodule, a parameter or a buffer."""
    return [module._modules.values(), module._parameters.values(), module._buffers.keys()]


def persistent_buffers(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that belong in its state dict, even if None."""
    names, unsaved = module._buffers.keys(), module._non_persistent_buffers_set
    return [name for name in names if name not in unsaved]


def module_versions(state_dict: Any) -> Any:
    """What tells each module, when it loads the state dict, which of its versions saved it."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def plain_name(name: str) -> str:
    """A name in a model, without what torch.compile adds for its wrapper."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing `function`, without importing the compiler to say so."""
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Random operators.


class Draw(NamedTuple):
    """A random operator that is about to use the default generator of `device`."""

    device: torch.device
    run: Callable[..., Any]
    takes_generator: bool
    """Whether `run` accepts `generator=`. The fused dropout kernels of GPUs do not."""


# A dispatch mode would see every operator, slow each one down, and change how some of them round.
# A dispatch key that a thread switches on for itself costs nothing but for the random ones. This
# is the key that torch sets aside for such a mode, and that nothing else has kernels for.
_KEY = "TESTING_ONLY_GenericMode"
_COMPOSITE = "CompositeImplicitAutograd"
_libraries: list[torch.library.Library] = []


class DrawRouter:
    """Hands the random operators of threads that have switched it on to `handle`. Make only one.

    torch's functions such as `manual_seed` and `get_rng_state` then work on `generator()`.
    It raises AttributeError or RuntimeError if this version of torch cannot do that.
    """

    def __init__(self, handle: Callable[[Draw], Any], generator: Callable[[], Any]) -> None:
        self._handle = handle
        self._key = cast(Any, torch._C._parse_dispatch_key(_KEY))
        self._default = cast(Any, torch.default_generator)._cdata
        self._is_on = partial(torch._C._dispatch_tls_is_dispatch_key_included, self._key)
        self._set = partial(torch._C._dispatch_tls_set_dispatch_key_included, self._key)
        self._tracing = torch._C.DispatchKey.Python, torch._C.DispatchKey.Functionalize
        others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        _libraries.extend([others, ours])  # A library that is freed takes its kernels along.
        others.fallback(torch.library.fallthrough_kernel, _KEY)
        never_compile(DrawRouter._kernel)
        for operator, names in _random_operators():
            ours.impl(operator, partial(self._kernel, operator, names), _KEY, with_keyset=True)
        _redirect_the_functions(generator)

    def switch(self, on: bool) -> bool:
        """For the calling thread. Returns whether it was on."""
        if (was_on := self._is_on()) != on:
            self._set(on)
        return was_on

    def _kernel(self, operator: Any, names: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        generator = given.get("generator")
        if generator is not None and generator._cdata == self._default:
            generator, args = None, args[: names.index("generator")]
            kwargs = {k: given[k] for k in names[len(args) :] if k in given} | {"generator": None}
        run = partial(operator.redispatch, keys.remove(self._key), *args)
        if generator is not None:
            return run(**kwargs)
        tensors = [each for each in given.values() if isinstance(each, Tensor)]
        device = tensors[0].device if tensors else torch.device("meta")
        if any(map(keys.has, self._tracing)):  # What runs below these keys is out of our sight.
            return self._handle(Draw(device, partial(run, **kwargs), takes_generator=False))
        if "generator" in names and device.type != "meta":
            return self._handle(Draw(device, partial(run, **kwargs), takes_generator=True))
        drops = given.get("train", True) and any(map(given.get, ("p", "dropout", "dropout_p")))
        if device.type not in ("cpu", "meta") and drops:
            return self._handle(Draw(device, partial(run, **kwargs), takes_generator=False))
        return run(**kwargs)  # If it draws, it does so by calling another of these operators.


def _redirect_the_functions(generator: Callable[[], Any]) -> None:
    """They find the CPU's generator in a global variable. Its attribute stays the real one."""
    real = torch.random.default_generator  # type: ignore[attr-defined]

    class Redirected:
        def __getattr__(self, name: str) -> Any:
            return getattr(generator(), name)

    attributes = {"default_generator": property(lambda module: real)}
    torch.random.__class__ = type("module", (type(torch.random),), attributes)
    vars(torch.random)["default_generator"] = Redirected()


def _random_operators() -> Iterator[tuple[Any, list[str]]]:
    """Each with the names of its arguments. Those that only call others are left out."""
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if "::" in name or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, _COMPOSITE):
            continue
        names = [each.name for each in torch._C._get_schema(f"aten::{name}", overload).arguments]
        # Looking every operator up, to read its tags, would take five times as long.
        if re.search("generator|dropout|rand", " ".join([name, *names])) and "choice" not in name:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                yield operator, names


# Backward passes and optimizers.

_OPTIMIZERS: Any = sys.modules[torch.optim.Optimizer.__module__]


class Backward:
    """Calls `value.backward()`, less its checks of arguments that are the same every time."""

    def __init__(self) -> None:
        self._run: Any = getattr(torch.autograd.graph, "_engine_run_backward", None)
        self._form: object = None

    def __call__(self, value: Tensor) -> None:
        form = (value.dtype, value.ndim, value.device)
        if form == self._form and not (has_torch_function_unary(value) or self._one._version):
            self._run((value,), (self._one,), False, False, (), True, accumulate_grad=True)
        else:
            value.backward()
            self._one: Tensor = torch.ones((), dtype=value.dtype, device=value.device)
            self._form = self._run and (value.dtype, 0, value.device)


def stored_values(sparse: Tensor) -> Tensor:
    """Unlike `values`, it needs no coalescing, and can be changed in place."""
    return sparse._values()


class FiniteCheck:
    """Says whether tensors on the CPU are finite."""

    def __init__(self) -> None:
        self._found = torch.zeros(1, dtype=torch.float32, device="cpu")
        self._one = torch.ones(1, dtype=torch.float32, device="cpu")

    def __call__(self, tensors: list[Tensor]) -> bool:
        try:
            # GradScaler's kernel, with a scale of 1: one call for all, a third of any other's cost.
            torch._amp_foreach_non_finite_check_and_unscale_(tensors, self._found, self._one)
        except (RuntimeError, AttributeError):  # It takes no complex numbers or expanded views.
            self._found.zero_()
            return all(tensor.isfinite().all() for tensor in tensors)
        if self._found.item():
            self._found.zero_()
            return False
        return True


def can_skip_by_itself(optimizer: Any) -> bool:
    """Whether a `found_inf` tensor has it skip a step, with the bits of not being called at all."""
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    if any(hooks) or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return False
    for group in optimizer.param_groups:
        # A skipped step would leave a new parameter with a state, and for SGD with a wrong one.
        is_new = any(p.grad is not None and p not in optimizer.state for p in group["params"])
        if not group["fused"] or (is_new and group.get("momentum") != 0):
            return False
    return True


class Stepper:
    """Calls `optimizer.step()`, less the wrapper that labels it for the profiler and runs hooks.

    That wrapper is a tenth of a small model's step. It is kept whenever it has a use: a profiler
    is on, a step hook is registered, or anyone but a scheduler has wrapped the method.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._override = optimizer, vars(optimizer).get("step")
        self._has_stepped = self._sets_grad_mode = False
        self._bare: Any = None
        with suppress(AttributeError):  # The wrappers are not the ones that we know.
            self._unwrap(optimizer, type(optimizer).step)

    def __call__(self) -> None:
        optimizer = self._optimizer
        if (
            self._bare is None
            or not self._has_stepped  # A scheduler has to see one step, or it warns.
            or self._is_profiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or any(self._global_hooks)
            or vars(optimizer).get("step") is not self._override
        ):
            optimizer.step()
            self._has_stepped = True
        elif self._sets_grad_mode:
            before = torch.is_grad_enabled()
            self._set_grad_enabled(optimizer.defaults["differentiable"])
            try:
                self._bare(optimizer)
            finally:
                self._set_grad_enabled(before)
        else:
            self._bare(optimizer)

    def _unwrap(self, optimizer: Any, step: Any) -> None:
        self._is_profiling = torch._C._autograd._profiler_enabled
        self._set_grad_enabled = torch._C._set_grad_enabled
        self._global_hooks = (
            _OPTIMIZERS._global_optimizer_pre_hooks,
            _OPTIMIZERS._global_optimizer_post_hooks,
        )
        _ = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        own = self._override
        is_a_schedulers = own is None or (
            own.__wrapped__ is step and own.__code__.co_filename == lr_scheduler.__file__
        )
        if is_a_schedulers and step.__code__ is Optimizer.profile_hook_step(print).__code__:
            # The second wrapper is mostly there for torch.compile.
            second = _OPTIMIZERS._use_grad_for_differentiable(print).__code__
            self._sets_grad_mode = (bare := step.__wrapped__).__code__ is second
            self._bare = bare.__wrapped__ if self._sets_grad_mode else bare


SCHEDULER_COUNTERS = {"_last_lr", "_step_count"}


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it is stepped before its optimizer has been."""
    vars(optimizer)["_opt_called"] = True


# Process groups, and collectives on a back end that is in none.


def timeout_of(group: Any) -> timedelta | None:
    """What `init_process_group` was given, if there is a group and torch will say."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return cast(timedelta, group._get_backend(group._device_types[0]).options._timeout)
    return None


def start_all_gather(backend: Any, flat: Tensor, own: Tensor) -> Any:
    if hasattr(backend, "_allgather_base"):
        return backend._allgather_base(flat, own)
    return backend.allgather([list(flat.chunk(backend.size()))], [own])


def start_reduce_scatter(backend: Any, own: Tensor, flat: Tensor) -> Any:
    if hasattr(backend, "_reduce_scatter_base"):
        return backend._reduce_scatter_base(own, flat)
    return backend.reduce_scatter([own], [list(flat.chunk(backend.size()))])


@contextmanager
def without_its_group(mesh: Any) -> Iterator[None]:
    """Have `fully_shard` keep a group that has only a rank and a size, which is all that it needs.

    With the real one, a model would keep its run's sockets open for as long as it lives.
    """
    place = torch.distributed.HashStore(), mesh.get_local_rank(), mesh.size()
    vars(mesh)["get_group"] = lambda *dimension: torch.distributed.ProcessGroup(*place)
    vars(mesh)["get_local_rank"] = lambda *dimension: place[1]
    try:
        yield
    finally:
        del vars(mesh)["get_group"], vars(mesh)["get_local_rank"]


def let_go_of_the_group(mesh: Any) -> None:
    """torch's caches keep every mesh, which would keep its ended group's sockets open."""
    getattr(mesh, "_pg_registry", {}).clear()


# DataLoaders.


def with_batch_sampler(loader: Any, sampler: Iterable[Any]) -> Iterable[Any]:
    """A copy of a DataLoader, which refuses a new sampler. It starts workers of its own."""
    own = copy.copy(loader)
    vars(own).update(batch_sampler=sampler, _iterator=None)
    return cast(Iterable[Any], own)


def end_loader_workers(iterator: Any) -> None:
    """End a DataLoader's workers and pipes now: an error's traceback would keep them alive."""
    if hasattr(iterator, "_shutdown_workers") and not getattr(
        iterator, "_persistent_workers", True
    ):
        iterator._shutdown_workers()
        iterator._workers, iterator._index_queues, iterator._task_info = [], [], {}
        iterator._worker_result_queue = iterator._data_queue = None


# Tracing, and CUDA graphs.


def prepare_for_tracing() -> None:
    """Call from a thread that outlives the replicas', before they shard or compile on the CPU.

    A CUDA build of torch 2.11 that finds no GPU keeps a pointer into the first thread that traces,
    and crashes at the next trace once that thread has ended.
    """
    if torch.__version__ < "2.13" and torch.version.cuda:
        getattr(torch._C, "_ensureCUDADeviceGuardSet", bool)()


@cache
def keep_tracing_to_its_thread() -> None:
    """While torch.fx traces, as it does to compile, it replaces two methods of every module.

    A call on any other thread would be taken for part of the trace, and fail.
    """
    with suppress(AttributeError):
        patcher: Any = torch.fx._symbolic_trace._Patcher
        patch = patcher.patch_method

        def patch_method(self: Any, cls: type, name: str, new: Any, *rest: Any, **more: Any) -> Any:
            if cls is not nn.Module:
                return patch(self, cls, name, new, *rest, **more)
            tracer, usual = threading.get_ident(), getattr(cls, name)

            @wraps(new)
            def method(*args: Any, **kwargs: Any) -> Any:
                return (new if threading.get_ident() == tracer else usual)(*args, **kwargs)

            return patch(self, cls, name, method, *rest, **more)

        patcher.patch_method = patch_method


def make_room_for_graphs() -> None:
    """Some versions of torch keep graphs only for the thread that first imported their module."""
    with suppress(ImportError, AttributeError):
        from torch._inductor.cudagraph_trees import local

        locks: dict[int, object] = defaultdict(threading.Lock)
        for name, value in (("tree_manager_containers", {}), ("tree_manager_locks", locks)):
            if not hasattr(local, name):
                setattr(local, name, value)
                torch._C._stash_obj_in_tls(name, value)
