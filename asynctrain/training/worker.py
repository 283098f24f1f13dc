"""Where a replica runs: its threads and device, and what a hook can make it wait for."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from ..loss import Scalars
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.supervisor import Supervisor

T = TypeVar("T")


class Worker:
    """`index` is its place in this process, and `number` its place in the whole job.

    `wake` is called when something that it was parked for is done.
    """

    device: Device

    def __init__(
        self, supervisor: Supervisor, index: int, number: int, wake: Callable[[], None]
    ) -> None:
        self.index, self.number = index, number
        self.thread = supervisor.executor(f"replica-{number}")
        self.track = supervisor.clock[f"replica {number}"]
        self._second_thread = supervisor.executor(f"replica-{number}-offload", last=True)
        self._second_track = supervisor.clock[f"replica {number} offload"]
        self._torch_threads = 1
        self._awaited: set[Future[Any]] = set()
        self._supervisor, self._wake = supervisor, wake

    async def start(self, device: str, place: int, threads: int | None, sharers: int) -> None:
        """`place` is among this machine's replicas, of which `sharers` share this process."""
        await self.thread.run(set_thread_count, threads, sharers)
        self._torch_threads = await self.thread.run(torch.get_num_threads)
        self.device = await self.thread.run(open_device, device, place)
        self._supervisor.defer(partial(self.thread.submit, self.device.close))
        self.thread.around, self.thread.keeps_openmp_threads = self.device.working, True

    def park_until(self, future: Future[Any]) -> None:
        """Whoever gives this replica its batches is to give it none until that is done."""
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        future.add_done_callback(lambda future: self._wake())

    def is_parked(self) -> bool:
        return bool(self._awaited)

    def offload(self, name: str, function: Callable[[], T]) -> Future[T]:
        """Call `function` on the second thread, and count its time under `name`."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def job() -> None:
            set_thread_count(self._torch_threads, 1)
            try:
                with self._second_track.doing(name):
                    result = function()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        self._second_thread.submit(job)
        return future


@dataclass
class UpdateInProgress:
    """What a replica and the hooks on its events both know of the current update."""

    replica: int
    step: int = 0
    epoch: int = 0
    batches: tuple[Any, ...] = ()
    is_skipped: bool = False
    skips_together: bool = False
    has_stepped: bool = False
    is_committed: bool = False
    """Whether it has gone too far to be undone."""
    is_torn: bool = False
    """Whether a function is under way that may change the weights in several steps."""
    is_in_a_hook: bool = False
    screens: bool = False
    """Whether a pass that is not finite is to be retried without its bad samples."""
    is_a_trial: bool = False
    """Whether it is a dry run, which ends before its first step."""
    overflowed: list[str | None] = field(default_factory=list)
    """The optimizers of the pass that was not finite."""
    weights_before: str | None = None
    """A fingerprint from before that function, to tell whether it has moved any by hand."""
    recorded: Scalars = field(default_factory=dict)
    """What has been recorded for its metrics, and the "grad_norm"."""
    before_last_backward: Callable[[float, float], object] | None = None
    """A sync plugin's function, of the update's weight and the factor that its gradients lack."""

    def where(self) -> str:
        return f"(replica {self.replica}, step {self.step})"
