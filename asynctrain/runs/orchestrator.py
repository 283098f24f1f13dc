"""The way in to whole runs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from ..data.sources import Batches
from ..errors import check_count, check_positive, check_seed
from ..events.registry import PluginEntry, check_plugins
from ..runtime.devices import DeviceName, check_devices
from ..runtime.supervisor import GRACE
from ..training.recipe import Recipe, check_recipe
from .loop import RunLoop
from .plan import Plan, Setup, Validation
from .result import Result
from .run import Run


class Orchestrator:
    """How a recipe is to be run. It holds no state between runs.

    `device` is one device, or a list with one per replica. `threads` is torch threads per
    replica; by default the host's count is divided among them. `grace` is how many seconds a
    run that is ending waits for a source, an observer or a cancelled run's async hook.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        replicas: int = 1,
        device: DeviceName | Sequence[DeviceName] = "auto",
        threads: int | None = None,
        plugins: Sequence[PluginEntry] = (),
        seed: int | None = None,
        grace: float = GRACE,
    ) -> None:
        replicas = check_count("replicas", replicas)
        self._setup = Setup(
            recipe=check_recipe(recipe),
            devices=check_devices(device, replicas),
            threads=None if threads is None else check_count("threads", threads),
            plugins=check_plugins(plugins, replicas),
            seed=check_seed(seed),
            grace=check_positive("grace", grace),
        )

    async def fit(
        self,
        train: Batches,
        validation: Batches | Validation | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        accumulate: int = 1,
        prefetch: int = 16,
    ) -> Result:
        """Train to the end. Cancelling this stops the run, and waits until it has stopped.

        `epochs=None` is one epoch or, with `max_steps`, as many as that takes. Each update uses
        `accumulate` batches, and at most `prefetch` more are read ahead.
        """
        plan = Plan(train, validation, epochs, max_steps, accumulate, prefetch)
        async with self._open(plan, paused=False) as run:
            return await run.wait()

    def open_run(
        self,
        train: Batches,
        validation: Batches | Validation | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        accumulate: int = 1,
        prefetch: int = 16,
        paused: bool = False,
    ) -> AbstractAsyncContextManager[Run]:
        """Train for the length of an `async with` block. Leaving it stops the run, and waits."""
        return self._open(Plan(train, validation, epochs, max_steps, accumulate, prefetch), paused)

    @asynccontextmanager
    async def _open(self, plan: Plan, paused: bool) -> AsyncIterator[Run]:
        loop = RunLoop(self._setup, plan, paused)
        supervisor, error = loop.supervisor, None
        supervisor.start(loop.run)
        try:
            await supervisor.until(lambda: loop.replicas)
            loop.released = True
            supervisor.changed.ring()
            yield Run(loop)
        except BaseException as caught:
            error = caught
            raise
        finally:
            await supervisor.leave(error, stop="the block was left")
