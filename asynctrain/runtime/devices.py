"""Where a worker computes: its torch threads, and on an accelerator its streams and copies."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..batch import Staged, map_tensors, remember_the_original, tensors_in
from ..errors import WorkerError
from ..torch_compat import FiniteCheck

DeviceName: TypeAlias = str | torch.device

_thread_default = threading.Lock()
_counted = threading.local()
_idle_streams: defaultdict[torch.device, list[tuple[Any, Any]]] = defaultdict(list)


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
    return [_check_name(str(name), spread) for name in names]


def _check_name(name: str, spread: bool) -> str:
    if name == "auto":
        return name
    try:
        kind = torch.device(name).type
    except RuntimeError:
        kind = "meta"
    if kind == "meta":
        raise ValueError(
            'device must be "auto", "cpu", or an accelerator such as "cuda", "cuda:1", "mps" or '
            f'"xpu"; got {name!r}'
        )
    if kind == "cpu" or name != kind or spread:
        return name
    # The current device is the calling thread's, which a replica's thread would not see.
    backend = getattr(torch, kind, None)
    is_initialized = getattr(backend, "is_initialized", bool)()
    return f"{kind}:{torch.accelerator.current_device_index() if is_initialized else 0}"


def open_device(name: str, replica: int = 0) -> "Device":
    """A name without a number spreads the replicas over such devices. "auto" takes only CUDA's."""
    if name == "auto":
        name = "cuda" if torch.cuda.device_count() and torch.cuda.is_available() else "cpu"
    if (where := torch.device(name)).type == "cpu":
        return Device()
    present = torch.accelerator.current_accelerator()
    count = _count_devices(where.type) if present and present.type == where.type else 0
    index = replica % max(count, 1) if where.index is None else where.index
    if index >= count:
        raise ValueError(
            f'device="{name}" is not on this machine, where torch sees {count} such GPU(s); '
            'use device="auto" or device="cpu"'
        )
    where = torch.device(where.type, index)
    return (
        WithStreams(where)
        if hasattr(torch.get_device_module(where), "Stream")
        else Accelerator(where)
    )


def _count_devices(kind: str) -> int:
    return torch.accelerator.device_count() if torch.get_device_module(kind).is_available() else 0


def finish_work_on(where: torch.device) -> None:
    """Wait for what this thread has asked of a device."""
    if where.type != "cpu":
        backend = torch.get_device_module(where)
        if hasattr(backend, "Stream"):
            backend.current_stream(where).synchronize()
        elif hasattr(backend, "synchronize"):
            backend.synchronize()


def check_alive(where: torch.device) -> None:
    """Call after an error, which no input is to blame for if the device has died."""
    if where.type != "cpu":
        try:
            torch.zeros(1, device=where).cpu()
        except torch.OutOfMemoryError:
            pass
        except RuntimeError as error:
            raise WorkerError(
                f"the device {where} has died, and only a new process can use it again. Start one, "
                "and resume from the last checkpoint"
            ) from error


@cache
def can_pin(where: torch.device) -> bool:
    """Whether there is pinned memory, to and from which that device copies without the host."""
    if where.type == "cpu" or not hasattr(torch.get_device_module(where), "Stream"):
        return False
    try:
        with Accelerator(where)._as_current():
            return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


@contextmanager
def on_a_stream_of_its_own(where: torch.device) -> Iterator[None]:
    """For a call beside training, whose every job waits for the default stream."""
    with closing(open_device(str(where))) as device, device.working():
        yield


class Device:
    """The CPU, where everything is at hand at once."""

    where = torch.device("cpu")
    is_async = False

    def __init__(self) -> None:
        self.stage: Callable[[Any], Staged] = Staged.in_place
        """Starts a batch on its way. Whichever thread reads the source calls it, ahead of need."""
        self.receive: Callable[[Staged], Any] = attrgetter("batch")
        self.all_finite: Callable[[list[Tensor]], float | Tensor] = FiniteCheck()
        """Gives 1 or 0, as a number to pass to `read`."""

    def working(self) -> AbstractContextManager[object]:
        """Wraps each job of the thread that computes here."""
        return nullcontext()

    def synchronize(self) -> None:
        """Finish this thread's work, so that other threads may read what it made."""

    def read(self, scalars: list[float | Tensor]) -> list[float]:
        """Bring numbers to the host, in one transfer."""
        return [float(scalar) for scalar in scalars]

    def close(self) -> None:
        """Call when its worker has ended."""


class Accelerator(Device):
    """Any device that `torch.accelerator` knows. This much needs no streams and no pinning."""

    is_async = True

    def __init__(self, where: torch.device) -> None:
        self.where = where
        try:
            self._widest = torch.empty(0, dtype=torch.float64, device=where).dtype
        except (TypeError, RuntimeError):  # Apple's GPUs have none.
            self._widest = torch.float32

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._as_current():
            try:
                try:
                    yield
                finally:
                    self.synchronize()
            except Exception:
                check_alive(self.where)
                raise

    def synchronize(self) -> None:
        finish_work_on(self.where)

    def stage(self, batch: Any) -> Staged:
        return Staged(map_tensors(batch, self._send), batch, None)

    def receive(self, staged: Staged) -> Any:
        return staged.batch

    def all_finite(self, tensors: list[Tensor]) -> float | Tensor:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if not tensors:
            return 1.0
        return torch.nn.utils.get_total_norm(tensors, torch.inf).isfinite()

    def read(self, scalars: list[float | Tensor]) -> list[float]:
        away = {i: s for i, s in enumerate(scalars) if isinstance(s, Tensor) and not s.is_cpu}
        if not away:
            return super().read(scalars)
        numbers = [scalar.reshape(()).to(self.where, self._widest) for scalar in away.values()]
        here = dict(zip(away, torch.stack(numbers).cpu().tolist(), strict=True))
        return super().read([here.get(index, scalar) for index, scalar in enumerate(scalars)])

    def _as_current(self) -> AbstractContextManager[object]:
        is_the_only_one = torch.accelerator.device_count() == 1
        return (
            nullcontext() if is_the_only_one else torch.accelerator.device_index(self.where.index)
        )

    def _send(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_cpu and tensor.layout is torch.strided):
            return tensor.to(self.where)
        return remember_the_original(tensor, tensor.to(self.where))


class WithStreams(Accelerator):
    """One worker's view of a GPU: a stream to compute on, and one that copies batches ahead."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        backend = self._backend = torch.get_device_module(where)
        self._default = backend.current_stream(where)
        try:  # Memory is cached for each stream, so a new one could reuse none of it.
            self._compute, self._copies = _idle_streams[where].pop()
        except IndexError:
            self._compute, self._copies = backend.Stream(where), backend.Stream(where)
        self._can_pin = can_pin(where)

    @contextmanager
    def working(self) -> Iterator[None]:
        with super().working(), self._backend.stream(self._compute):
            # Between jobs, async hooks and the host use the model on the default stream.
            self._compute.wait_stream(self._default)
            yield

    def synchronize(self) -> None:
        self._compute.synchronize()

    def stage(self, batch: Any) -> Staged:
        self._copies.wait_stream(self._backend.current_stream(self.where))
        with self._as_current(), self._backend.stream(self._copies):
            return Staged(map_tensors(batch, self._send), batch, self._copies.record_event())

    def receive(self, staged: Staged) -> Any:
        self._compute.wait_event(staged.arrived)
        for tensor in tensors_in(staged.batch):
            if tensor.layout is torch.strided:
                tensor.record_stream(self._compute)
        return staged.batch

    def close(self) -> None:
        _idle_streams[self.where].append((self._compute, self._copies))

    def _send(self, tensor: Tensor) -> Tensor:
        if not (self._can_pin and tensor.is_cpu and tensor.layout is torch.strided):
            return super()._send(tensor)
        # pin_memory() keeps strides: it refuses an expanded tensor, and pins all around a slice.
        # A source that reuses its memory has had its batch copied by now.
        is_ready = tensor.is_contiguous() and tensor.is_pinned()
        pinned = tensor if is_ready else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return remember_the_original(pinned, pinned.to(self.where, non_blocking=True))
