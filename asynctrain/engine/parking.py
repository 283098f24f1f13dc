"""Keeping the replicas at rest, and serving requests from outside meanwhile."""

from collections.abc import Callable

import anyio

from ..data.progress import DataProgress
from ..distributed.coordinator import Coordinator
from ..errors import Aborted
from ..events.bus import Bus
from ..runtime.requests import Requests
from ..serving.looks import Looks
from ..training.replica_set import ReplicaSet
from .lifecycle import Lifecycle, Phase
from .saving import Saver


class Parking:
    """There is one way to park: halt the dispatcher, and wait in `rest` once the replicas have."""

    def __init__(
        self,
        life: Lifecycle,
        progress: DataProgress,
        saver: Saver,
        bus: Bus,
        coordinator: Coordinator,
        replicas: ReplicaSet,
    ) -> None:
        self._life, self._supervisor = life, life.supervisor
        self._saver, self._bus, self._coordinator, self._track = (
            saver,
            bus,
            coordinator,
            replicas.track,
        )
        self.is_resting = False

        def interrupt() -> None:
            progress.halt()
            life.supervisor.changed.ring()

        def wake() -> None:
            progress.wake()
            life.supervisor.changed.ring()

        self.looks, self._thread = Looks(replicas, wake), replicas.thread
        self.interrupt = interrupt
        """Brings the replicas to rest, and has the run look at what is asked of it."""
        self.requests = Requests(interrupt)
        life.supervisor.watch(interrupt)

    async def rest(
        self,
        until: Callable[[], bool] = lambda: True,
        waiting_for: str | None = None,
        *,
        ending: bool = False,
    ) -> bool:
        """Stay parked, serving requests, until there is reason to go on. False on a stop.

        With `ending`, these are the last requests that may change or save the run. The processes
        of a job rest together, and get the same answer.
        """
        life, supervisor, coordinator = self._life, self._supervisor, self._coordinator

        def may_go_on() -> bool:
            paused = supervisor.pausing and not (ending or life.phase >= Phase.ENDING)
            return supervisor.stopping or (until() and not paused)

        def has_news() -> bool:
            return (
                bool(self.requests or self.looks)
                or may_go_on()
                or (until() and activity is not None)
            )

        stopping = False
        while not supervisor.aborted:
            if self.looks:
                await self._thread.run(self.looks.take)
            is_waiting, is_saving, stopping = await coordinator.any_of(
                self.requests or not may_go_on(), self._saver.put_off, supervisor.stopping
            )
            if not (is_saving or is_waiting):
                break
            if stopping:
                await self._stop_together()
            if is_saving:
                await self._saver.catch_up()
            self.is_resting = not ending
            self._bus.delivery.flush()
            supervisor.changed.ring()
            activity = None if until() else waiting_for
            with self._track.doing(activity), anyio.move_on_after(coordinator.poll_interval):
                await supervisor.changed.until(has_news)
            if self.requests:
                await self.requests.serve_one()
        self.is_resting = False
        life.enter(Phase.ENDING if ending else Phase.TRAINING)
        if supervisor.aborted:
            raise Aborted
        if stopping:
            await self._stop_together()
        return not stopping

    async def _stop_together(self) -> None:
        supervisor = self._supervisor
        own = supervisor.stop_message if supervisor.stopping else None
        messages = await self._coordinator.all_gather(own)
        if not supervisor.stopping:
            supervisor.stop(next(message for message in messages if message is not None))
