"""The way in to whole runs."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast
from weakref import WeakValueDictionary

from torch import nn

from .data.inbox import Inbox
from .data.kinds import check_batches
from .data.source import Batches
from .distributed.rendezvous import Rank, find_rank
from .engine.lifecycle import Phase, Result
from .engine.plan import Plan
from .engine.session import Session
from .errors import check_count
from .events.plugin_set import PluginEntry
from .rollouts.players import Rollouts
from .run import Run
from .runtime.children.process import check_for_children
from .runtime.devices import DeviceName, check_devices
from .runtime.supervisor import GRACE
from .serving.served import Opening
from .storage import PathName
from .training.recipe import Recipe, Setup
from .validation.evaluation import evaluate, predict
from .validation.scorer import Validation, Validations, as_sets, scoring_function

if TYPE_CHECKING:
    from .isolation import host as isolated

_trained: WeakValueDictionary[int, Recipe] = WeakValueDictionary()


class Orchestrator:
    """Says how a recipe is to be run. It holds no state between runs.

    Args:
        recipe: The model, its optimizer and its loss.
        replicas: How many copies of the model this process trains, each on a thread of its own.
            More than one needs a sync plugin.
        device: One device, or a list with one for each replica. "auto" takes GPUs if there are any.
        threads: torch threads for each replica. By default the host's are divided among them.
        plugins: Plugins, decorated functions, factories and entry-point names, in their order.
        seed: Makes a run repeat, bit for bit on a CPU.
        isolation: "process" trains in a child process, so that a busy loop cannot slow it down.
        distributed: Whether the processes that torchrun started are to share one run.
        grace: How many seconds a run that is ending waits for a source, an observer or a
            cancelled run's async hook.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range, or two of them do not go together.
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
        if isolation not in ("thread", "process"):
            raise ValueError(f'isolation must be "thread" or "process"; got {isolation!r}')
        if distributed and isolation == "process":
            raise ValueError(
                "distributed=True trains in the processes of torchrun; leave out isolation="
            )
        self._kind: type[Session | isolated.IsolatedRun] = Session
        if isolation == "process":
            from .isolation.host import IsolatedRun  # Here, since few runs need it.

            check_for_children('isolation="process"', "leave it out, to train on a thread")
            self._kind = IsolatedRun
        rank = find_rank() if distributed else Rank()
        devices = check_devices(device, check_count("replicas", replicas), spread=rank.size > 1)
        self._setup = Setup(recipe, devices, threads, plugins, seed, grace, rank)

    async def fit(
        self,
        train: Batches | Inbox | Rollouts,
        validation: Validations | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        accumulate: int = 1,
        prefetch: int = 16,
        resume_from: PathName | None = None,
    ) -> Result:
        """Train to the end. Cancelling this stops the run, and waits until it has stopped.

        Args:
            train: A DataLoader, `Arrays`, `Partitions`, an `Inbox`, `Rollouts`, or any plain or
                async iterable of batches.
            validation: Such a source to score at each epoch's end, a `Validation`, or several of
                either by name.
            epochs: How many passes to make. None is one or, with `max_steps`, as many as it takes.
            max_steps: The update after which to finish.
            accumulate: How many batches each replica uses for one update.
            prefetch: How many more batches may be read ahead.
            resume_from: A checkpoint, or a folder of them. `epochs` and `max_steps` then include
                what it has done. An empty or absent folder starts afresh.

        Returns:
            The trained model, with the scores and the reason why the run ended.

        Raises:
            CheckpointError: If `resume_from` is damaged or another model's, or a save fails.
            NonFiniteError: If fifty updates in a row are not finite.
            WorkerError: If another process of the run is gone.
            Exception: Whatever the source, the loss or a hook raised, with a note that names it.
        """
        counts = (epochs, max_steps, accumulate, prefetch)
        plan = Plan(self._setup.rank, train, validation, *counts, resume_from, is_steered=False)
        async with Opening(partial(self._start, plan, paused=False)) as run:
            return await run.wait()

    def open_run(
        self,
        train: Batches | Inbox | Rollouts,
        validation: Validations | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        accumulate: int = 1,
        prefetch: int = 16,
        resume_from: PathName | None = None,
        paused: bool = False,
    ) -> Opening[Run]:
        """Train for the length of an `async with` block. Leaving it stops the run, and waits.

        Or await this, and the run lives until `run.aclose()` or the end of the event loop. It takes
        the arguments of `fit`, and one more.

        Args:
            paused: Whether to wait for `run.resume()` before the first update.

        Returns:
            A context manager that gives the `Run`. On leaving, it raises the run's failure unless
            `run.wait()` already has.
        """
        counts = (epochs, max_steps, accumulate, prefetch)
        plan = Plan(self._setup.rank, train, validation, *counts, resume_from)
        return Opening(partial(self._start, plan, paused))

    async def evaluate(
        self, source: Validations, *, model: nn.Module | None = None
    ) -> dict[str, float]:
        """Score a copy of `model`, or of the recipe's, on a thread. No plugin takes part.

        Args:
            source: The batches to score, a `Validation` with a `score`, or several by name.
            model: The model, such as `result.model`. It is not changed.

        Returns:
            The "loss" and the other metrics, by name.

        Raises:
            StateError: If the model is in a live run.
        """
        sets = as_sets(source) or {None: Validation(cast(Batches, source))}  # None is refused.
        self._check_the_model(model, "evaluate", "score")
        return await evaluate(self._setup, sets, model)

    def predict(self, source: Batches, *, model: nn.Module | None = None) -> AsyncIterator[Any]:
        """Give the outputs of a copy of `model`, or of the recipe's, for each batch in turn.

        Use it with `async for`. If you may leave that loop early, wrap this in
        `contextlib.aclosing`, so that its threads end at once. No plugin takes part.

        Args:
            source: The batches. Their labels are left out, if they are a `Batch`, or pairs for
                which the recipe's loss is `supervised` or the model takes only one input.
            model: The model, such as `result.model`. It is not changed.

        Returns:
            An async iterator over the outputs, computed in eval mode and without gradients.

        Raises:
            StateError: If the model is in a live run.
        """
        check_batches(source, "prediction")
        self._check_the_model(model, "predict", "use")
        return predict(self._setup, source, model)

    def _check_the_model(self, model: object, call: str, verb: str) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a module, such as result.model; got {type(model)}")
        recipe = self._setup.recipe
        if model is None and not isinstance(recipe.model, nn.Module) and id(recipe) in _trained:
            raise ValueError(
                f"{call} would {verb} a new model from the recipe's function, and not the one that "
                f"was trained. Pass model=result.model or, for a new one, model=recipe.model()"
            )

    async def _start(self, plan: Plan, paused: bool) -> Run:
        setup = self._setup
        for validation in plan.validations.values():
            scoring_function(validation, setup.recipe)  # Before anything is built.
        session = self._kind(setup, plan, paused)
        await session.supervisor.start_and_wait(session.run, lambda: session.phase >= Phase.READY)
        _trained[id(setup.recipe)] = setup.recipe
        session.enter(Phase.STARTING)
        return Run(session)
