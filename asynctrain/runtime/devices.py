"""Where a worker computes: its torch threads, and on CUDA its streams and copies."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..batch import map_tensors, send_with_twin, tensors_in

DeviceName: TypeAlias = str | torch.device

_thread_default = threading.Lock()
_counted = threading.local()


def set_thread_count(count: int | None, sharers: int) -> None:
    """Give the calling thread `count` torch threads, or its share of the host's. Once only."""
    if getattr(_counted, "done", False):
        return
    _counted.done = True
    with _thread_default:
        # Asking first also stops this thread's first parallel op from resetting its count.
        default = torch.get_num_threads()
        count = count or max(1, default // sharers)
        if count != default:
            torch.set_num_threads(count)
            # That also set the default for threads yet to start, which is the host's to keep.
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()


def check_devices(
    device: DeviceName | Sequence[DeviceName], replicas: int, spread: bool = False
) -> list[str]:
    """One device name per replica. Whether the machine has them is for `open_device` to find.

    With `spread`, as among the processes of a job, a bare "cuda" does not mean the current GPU.
    """
    names = list(device) if isinstance(device, list | tuple) else [device] * replicas
    if len(names) != replicas:
        raise ValueError(
            f"device lists {len(names)} devices for {replicas} replica(s); give one device, or "
            f"one per replica with replicas={len(names)}"
        )
    for name in map(str, names):
        kind, colon, index = name.partition(":")
        if name != "auto" and (kind not in ("cpu", "cuda") or (colon and not index.isdecimal())):
            raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N"; got {name!r}')
    # The current GPU is the calling thread's, which a replica's thread would not see.
    current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda:0"
    return [current if name == "cuda" and not spread else name for name in map(str, names)]


def open_device(name: str, replica: int = 0) -> "Device":
    """With "auto", replicas are spread over the GPUs, if there are any. So they are by "cuda"."""
    gpus = 0 if name.startswith("cpu") else torch.cuda.device_count()
    if name.startswith("cpu") or (name == "auto" and not (gpus and torch.cuda.is_available())):
        return Device()
    index = int(name.partition(":")[2] or replica % max(gpus, 1))
    if index >= gpus:
        raise ValueError(
            f'device="{name}" is not on this machine, where torch sees {gpus} GPU(s); '
            'use device="auto" or device="cpu"'
        )
    return CudaDevice(index)


class Staged(NamedTuple):
    """A batch on its way to a device, and the batch as its source gave it."""

    batch: Any
    original: Any
    arrived: Any


class Device:
    """The CPU, where everything is at hand at once."""

    where = torch.device("cpu")
    is_async = False

    def __init__(self) -> None:
        self._found = torch.zeros(1, dtype=torch.float32)
        self._one = torch.ones(1, dtype=torch.float32)

    def working(self) -> AbstractContextManager[object]:
        """Wraps each job of the thread that computes here."""
        return nullcontext()

    def synchronize(self) -> None:
        """Finish this thread's work, so that other threads may read what it made."""

    def stage(self, batch: Any) -> Staged:
        """Start a batch on its way. Called ahead of need, by whichever thread reads the source."""
        return Staged(map_tensors(batch), batch, None)

    def receive(self, staged: Staged) -> Any:
        return staged.batch

    def all_finite(self, tensors: list[Tensor]) -> float | Tensor:
        """1 or 0, as a number to pass to `read`."""
        try:
            # GradScaler's kernel, with a scale of 1: one call for all, a third of any other's cost.
            torch._amp_foreach_non_finite_check_and_unscale_(tensors, self._found, self._one)
        except (
            RuntimeError,
            AttributeError,
        ):  # It takes neither complex numbers nor expanded views.
            self._found.zero_()
            return float(all(tensor.isfinite().all() for tensor in tensors))
        if self._found.item():
            self._found.zero_()
            return 0.0
        return 1.0

    def read(self, scalars: list[float | Tensor]) -> list[float]:
        """Bring numbers to the host, in one transfer."""
        return [float(scalar) for scalar in scalars]


class CudaDevice(Device):
    """One worker's view of a GPU: a stream to compute on, and one that copies batches ahead."""

    is_async = True

    def __init__(self, index: int) -> None:
        self.where = torch.device("cuda", index)
        self._compute = torch.cuda.Stream(self.where)
        self._copies = torch.cuda.Stream(self.where)

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.device(self.where), torch.cuda.stream(self._compute):
            # Between jobs, async hooks and the host use the model on the default stream.
            self._compute.wait_stream(torch.cuda.default_stream(self.where))
            try:
                yield
            finally:
                self.synchronize()

    def synchronize(self) -> None:
        self._compute.synchronize()

    def stage(self, batch: Any) -> Staged:
        self._copies.wait_stream(torch.cuda.current_stream(self.where))
        with torch.cuda.device(self.where), torch.cuda.stream(self._copies):
            return Staged(map_tensors(batch, self._copy), batch, self._copies.record_event())

    def receive(self, staged: Staged) -> Any:
        self._compute.wait_event(staged.arrived)
        for tensor in tensors_in(staged.batch):
            if tensor.layout is torch.strided:
                tensor.record_stream(self._compute)
        return staged.batch

    def all_finite(self, tensors: list[Tensor]) -> float | Tensor:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if not tensors:
            return 1.0
        norms = torch._foreach_norm(tensors, torch.inf)
        return torch.stack([norm.to(self.where) for norm in norms]).isfinite().all()

    def read(self, scalars: list[float | Tensor]) -> list[float]:
        away = {i: s for i, s in enumerate(scalars) if isinstance(s, Tensor) and s.is_cuda}
        if not away:
            return super().read(scalars)
        fetched = torch.stack([scalar.reshape(()).double() for scalar in away.values()]).tolist()
        here = dict(zip(away, fetched, strict=True))
        return super().read([here.get(index, scalar) for index, scalar in enumerate(scalars)])

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.layout is torch.strided:
            pinned = tensor.pin_memory()
            return send_with_twin(pinned, pinned.to(self.where, non_blocking=True))
        return tensor.to(self.where)
