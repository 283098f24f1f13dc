"""The way in to whole runs."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Literal
from weakref import WeakValueDictionary

from torch import nn

from ..data.sources import Batches
from ..errors import check_count, check_positive, check_seed
from ..events.registry import PluginEntry, check_plugins
from ..runtime.devices import DeviceName, check_devices
from ..runtime.logs import get_logger
from ..runtime.rendezvous import Seat, find_seat
from ..runtime.supervisor import GRACE
from ..training.recipe import Recipe, check_recipe
from .checkpoints.manifest import PathName
from .engine import Engine
from .evaluation import evaluate
from .isolation.host import IsolatedRun
from .loop import RunLoop
from .plan import Plan, Setup, Validation
from .result import Result
from .run import Run

_ENGINES: dict[str, Callable[[Setup, Plan, bool], Engine]] = {
    "thread": RunLoop,
    "process": IsolatedRun,
}
_trained: WeakValueDictionary[int, Recipe] = WeakValueDictionary()


class Orchestrator:
    """How a recipe is to be run. It holds no state between runs.

    `device` is one device, or a list with one per replica. `threads` is torch threads per
    replica; by default the host's count is divided among them. `grace` is how many seconds a
    run that is ending waits for a source, an observer or a cancelled run's async hook. With
    `distributed`, each process that torchrun started has `replicas` replicas of one run.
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
        isolation: Literal["thread", "process"] = "thread",
        distributed: bool = False,
        grace: float = GRACE,
    ) -> None:
        if isolation not in _ENGINES:
            raise ValueError(f'isolation must be "thread" or "process"; got {isolation!r}')
        if distributed and isolation == "process":
            raise ValueError(
                "distributed=True trains in the processes of torchrun; leave out isolation="
            )
        self._engine = _ENGINES[isolation]
        seat = find_seat() if distributed else Seat()
        replicas = check_count("replicas", replicas)
        self._setup = Setup(
            recipe=check_recipe(recipe),
            devices=check_devices(device, replicas, spread=seat.size > 1),
            threads=None if threads is None else check_count("threads", threads),
            plugins=check_plugins(plugins, replicas * seat.size),
            seed=check_seed(seed),
            grace=check_positive("grace", grace),
            seat=seat,
        )
        self._plan = partial(Plan, seat)

    async def fit(
        self,
        train: Batches,
        validation: Batches | Validation | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        accumulate: int = 1,
        prefetch: int = 16,
        resume_from: PathName | None = None,
    ) -> Result:
        """Train to the end. Cancelling this stops the run, and waits until it has stopped.

        `epochs=None` is one epoch or, with `max_steps`, as many as that takes. Each update uses
        `accumulate` batches, and at most `prefetch` more are read ahead. `resume_from` is a
        checkpoint or a folder of them; `epochs` and `max_steps` then include what it has done.
        """
        plan = self._plan(train, validation, epochs, max_steps, accumulate, prefetch, resume_from)
        plan.is_steered = False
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
        resume_from: PathName | None = None,
        paused: bool = False,
    ) -> AbstractAsyncContextManager[Run]:
        """Train for the length of an `async with` block. Leaving it stops the run, and waits."""
        plan = self._plan(train, validation, epochs, max_steps, accumulate, prefetch, resume_from)
        return self._open(plan, paused)

    async def evaluate(
        self, source: Batches | Validation, *, model: nn.Module | None = None
    ) -> dict[str, float]:
        """Score a copy of `model`, or of the recipe's, on a thread. No plugin takes part."""
        validation = source if isinstance(source, Validation) else Validation(source)
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a module, such as result.model; got {type(model)}")
        recipe = self._setup.recipe
        if model is None and not isinstance(recipe.model, nn.Module) and id(recipe) in _trained:
            get_logger().warning(
                "evaluate is scoring a new model from the recipe's function, not the one that was "
                "trained. To score that, pass model=result.model"
            )
        return await evaluate(self._setup, validation, model)

    @asynccontextmanager
    async def _open(self, plan: Plan, paused: bool) -> AsyncIterator[Run]:
        engine = self._engine(self._setup, plan, paused)
        async with engine.supervisor.owning(engine.run):
            await engine.supervisor.until(lambda: engine.ready)
            _trained[id(self._setup.recipe)] = self._setup.recipe
            engine.release()
            yield Run(engine)
