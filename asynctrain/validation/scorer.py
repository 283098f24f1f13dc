"""What is to be validated, and one pass of a model over such a source."""

import math
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from numpy import ndarray
from torch import Tensor, nn

from ..batch import describe
from ..checkpoints.weights import weights_of
from ..data.dispatcher import Dispatcher, Rounds
from ..data.kinds import check_batches, make_source
from ..data.partitions.partitions import Partitions
from ..data.prefetch import Order
from ..data.progress import measure
from ..data.source import Batches, Source
from ..distributed.coordinator import Coordinator
from ..distributed.rendezvous import Rank
from ..errors import accepts, blame, blaming, check_count, check_every, is_async
from ..loss import Means, Totals, score_together, unpack
from ..models.base import Base
from ..models.borrowing import Shown, borrowed, showing, shown_entries
from ..models.copying import CannotCopy, Snapshot, copy_model, move_criteria
from ..models.losses import metric_objects
from ..rollouts.players import LocalPlayers, Rollouts
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.randomness import RandomStream, derive_seed, sparing_the_autocast_cache
from ..runtime.supervisor import Supervisor
from ..serving.forward import Forward
from ..serving.server import Entry, Lane, LocalVersion, Policy, warn_of_no_copy
from ..sharding.shards import Shards, shards_of
from ..training.recipe import Recipe, Setup, autocast, training_function
from ..training.reports import with_prefix


@dataclass(frozen=True)
class Validation:
    """Score `source` every `every` updates, or by default at each epoch's end.

    The final weights of a finished run are always scored as well.

    Args:
        source: The held-out batches, in any form that a training source may have.
        every: How many updates lie between two scores. None means once for each epoch. With a
            `timedelta` it goes by the clock, even while the run is idle, if the weights are new.
        background: Whether a snapshot is scored while training goes on. If not, training waits
            while the model itself is scored.
        score: A function `(model, batches) -> dict` of numbers that takes the loss's place, for
            scores that are not means over the batches. An `async def` one is called on the loop,
            with a `Policy` and `source` itself.
        check: How many batches to try before the first update. That reports nothing but an error.

    Raises:
        TypeError: If `source` is no source of batches, or `score` is not such a function.
        ValueError: If `every` is below 1.
    """

    source: Batches
    _: KW_ONLY
    every: int | timedelta | None = None
    background: bool = True
    score: Callable[[Any, Any], Mapping[str, Any] | Awaitable[Mapping[str, Any]]] | None = None
    check: int = 0

    def __post_init__(self) -> None:
        check_batches(self.source, "validation")
        check_every(self.every)
        check_count("check", self.check, least=0)
        if self.score is not None and not (callable(self.score) and accepts(self.score, 1, 2)):
            raise TypeError(
                "score must be a plain function (model, batches) -> dict, or an async one "
                f"(policy, source) -> dict; got {self.score!r}"
            )
        is_odd = self.check or isinstance(self.source, Partitions)
        if self.score is not None and is_async(self.score) and is_odd:
            raise ValueError(
                "an async score reads its source by itself, so it takes neither check= nor "
                "Partitions. Give it a list, or anything else that it can read"
            )


SetName: TypeAlias = str | None
"""That of a run's only set, given without a name, is None."""
Validations: TypeAlias = Batches | Validation | Mapping[str, Batches | Validation]


def as_sets(given: Validations | None) -> dict[SetName, Validation]:
    """What was given as `validation=`, by name."""
    if given is None:
        return {}
    sets: dict[SetName, Any] = {None: given}
    if isinstance(given, Mapping) and not any(
        isinstance(v, Tensor | ndarray) for v in given.values()
    ):
        sets = {name: given[name] for name in given}
        if not sets or not all(isinstance(name, str) and name and "/" not in name for name in sets):
            raise ValueError(
                'name each validation set, without a "/", as in validation={"news": source}; got '
                f"the names {list(sets)}"
            )
    return {n: v if isinstance(v, Validation) else Validation(v) for n, v in sets.items()}


def source_of(name: SetName, validation: Validation, rank: Rank) -> Source:
    """What `score` computes is no mean, so it cannot be put together from processes' shares."""
    source = make_source(validation.source, "validation", rank.share(validation.score is None))
    source.name += "" if name is None else f" {name!r}"
    return source


def scoring_function(validation: Validation, recipe: Recipe) -> Callable[..., Any]:
    for function in (validation.score, recipe.validation_loss, recipe.loss):
        if function is not None:
            return function
    raise ValueError(
        "validation needs something to compute, and the recipe has only an update function. Give "
        "Recipe(loss=...), or Validation(source, score=...)"
    )


class Subject(NamedTuple):
    """A model to be scored, and the loss or `score` function that goes with it for each set."""

    model: nn.Module
    functions: dict[SetName, Callable[..., Any]]
    is_copy: bool
    """If not, whatever scoring does to the model is undone afterwards."""
    shown: Shown
    """What a model that is no copy has to be given while it is scored."""

    def weights(self) -> dict[str, Any]:
        (weights := weights_of(self.model)).update(shown_entries(self.model, self.shown))
        return weights


class _Set(NamedTuple):
    """One validation set, as it is about to be scored."""

    name: SetName
    source: Source
    is_custom: bool
    step: int
    most: float
    """How many of its batches are wanted."""
    subject: Subject
    weights: dict[str, Any] | None
    """Rank 0's, if this process has others."""
    means: Means
    totals: Totals

    def seed(self, setup: Setup, purpose: str) -> int | None:
        labels = filter(None, [self.name, setup.rank.number])
        return derive_seed(setup.seed, purpose, self.step, *labels)


class _Stopped(BaseException):
    """Passes through a user's `score`, which must not take part of the data for all of it."""


class Scorer:
    """Has a thread, a device stream and a random stream of its own, so training is untouched."""

    device: Device

    def __init__(
        self,
        supervisor: Supervisor,
        coordinator: Coordinator,
        setup: Setup,
        sets: dict[SetName, Validation],
        sources: list[Source],
        prefetch: int,
    ) -> None:
        self.sets = sets
        self.thread = supervisor.executor("validation")
        self._supervisor = supervisor
        self._coordinator = coordinator
        self._setup = setup
        self._sources = dict(zip(sets, sources, strict=True))
        functions = {name: scoring_function(each, setup.recipe) for name, each in sets.items()}
        self._functions = {name: each for name, each in functions.items() if not is_async(each)}
        self.judges = {
            name: LocalPlayers(Rollouts(partial(_judge, each, sets[name].source)), "the score")
            for name, each in functions.items()
            if is_async(each)
        }
        """An async score is played as a rollout is."""
        self._prefetch = prefetch
        self._dispatcher: Dispatcher | None = None
        supervisor.watch(lambda: None if self._dispatcher is None else self._dispatcher.halt())

    async def open(self) -> None:
        await self.thread.run(set_thread_count, self._setup.threads, len(self._setup.devices))
        first = self._coordinator.local_rank * len(self._setup.devices)
        self.device = await self.thread.run(open_device, self._setup.devices[0], first)
        self.thread.around = self.device.working
        self._supervisor.defer(partial(self.thread.submit, self.device.close))
        for source in self._sources.values():
            await measure(source, self._coordinator, self.thread)
        for judge in self.judges.values():
            judge.begin(self._supervisor)
            self._supervisor.start_worker(partial(self._stop_with_the_run, judge))

    def subject(self, model: nn.Module, on_a_copy: bool, shown: Shown) -> Subject:
        """Call off the loop, while nothing trains `model`. If it cannot be copied, it is not.

        Weights that are `shown` in place of its own are scored on a copy too, for the hooks' sake.
        """
        functions = self._functions
        move_criteria(functions.values(), model, self.device.where)
        if (on_a_copy or shown) and shards_of(model) is None:
            together = partial(_no_function, *functions.values())  # So that all follow one copy.
            try:
                with showing(model, shown):
                    loss = training_function(self._setup.recipe)
                    copy, followed = copy_model(model, "snapshot", loss, together)
            except CannotCopy as error:
                warn_of_no_copy(self._supervisor, error)
            else:
                own = zip(functions, cast("partial[None]", followed).args, strict=True)
                return Subject(copy, dict(own), is_copy=True, shown={})
        return Subject(model, functions, is_copy=False, shown=shown)

    def snapshot(self, subject: Subject, step: int, revision: int) -> Snapshot:
        """What has just been scored, as a model that nothing will train."""
        model = subject.model
        if not subject.is_copy:
            with showing(model, subject.shown):
                model = copy_model(model, "snapshot", training_function(self._setup.recipe)).model
            Forward(self._setup, self._supervisor, "snapshot").enter_eval_mode(model, step)
        return Snapshot(model=model, step=step, revision=revision)

    async def score(
        self,
        subject: Subject,
        names: Iterable[SetName],
        step: int,
        base: Base | None = None,
        *,
        is_a_check: bool = False,
    ) -> dict[str, float] | None:
        """Those sets' losses and metrics, or None if the run was stopped meanwhile."""
        weights, scores = None, dict[str, float]()
        if shards_of(subject.model) is None:
            find = self._coordinator.weights_of_rank_0
            weights = await self.thread.run(find, subject.weights, base)
        for name in names:
            options = self.sets[name]
            most = options.check if is_a_check else math.inf
            source, is_custom = self._sources[name], options.score is not None
            chosen = _Set(name, source, is_custom, step, most, subject, weights, Means(), Totals())
            score = self._ask_the_judge if name in self.judges else self._score_a_set
            if (found := await score(chosen)) is None:
                return None
            scores |= with_prefix(name, found)
        return scores

    async def _ask_the_judge(self, chosen: _Set) -> dict[str, float] | None:
        """In a job, rank 0 does."""
        scores, name = None, f"validation {chosen.name} {chosen.step}"
        if not self._coordinator.rank:
            forward = Forward(self._setup, self._supervisor, name)
            snapshot = await self.thread.run(self.snapshot, chosen.subject, chosen.step, 0)
            await self.thread.run(forward.enter_eval_mode, snapshot.model, chosen.step)
            version = LocalVersion(Entry(snapshot), Lane(forward, self.thread))
            seed = chosen.seed(self._setup, "validation")
            scores = await self.judges[chosen.name].play(0, version, seed, None)
        self._supervisor.raise_the_failure()
        return (await self._coordinator.all_gather(scores))[0]

    async def _stop_with_the_run(self, judge: LocalPlayers) -> None:
        await self._supervisor.changed.until(lambda: self._supervisor.stopping)
        await judge.stop()

    async def _score_a_set(self, chosen: _Set) -> dict[str, float] | None:
        coordinator, means, totals = self._coordinator, chosen.means, chosen.totals
        if is_whole := bool(coordinator.rank and chosen.is_custom):  # Rank 0 has all the batches.
            if (shards := shards_of(chosen.subject.model)) is not None:
                await self.thread.run(_send_weights, shards)
        else:
            is_whole = await self._score_share(chosen)
        shares = await coordinator.all_gather(
            (means.entries, totals.state_dict()) if is_whole else None
        )
        if None in shares:
            return None
        entries, states = zip(*filter(None, shares), strict=True)
        has_data = chosen.is_custom or (self._dispatcher is not None and self._dispatcher.batches)
        if not (await coordinator.any_of(has_data))[0]:
            raise chosen.source.emptiness()
        scores = Means.of(entries).result() or ({} if chosen.is_custom else {"loss": math.nan})
        if any(states):
            own = await self.thread.run(self._score_totals, chosen, list(states))
            for each in await coordinator.all_gather(own):  # One without batches has no pattern.
                scores |= each
        return scores

    def _score_totals(self, chosen: _Set, states: list[Any]) -> dict[str, float]:
        with blaming("a metric of the validation"):
            patterns = metric_objects(chosen.subject.functions[chosen.name], chosen.subject.model)
            return score_together(patterns | chosen.totals.metrics, states)

    async def _score_share(self, chosen: _Set) -> bool:
        """Return whether it came to the end of this process's share."""
        where = f"replica 0's weights of step {chosen.step}"
        seed = chosen.seed(self._setup, "validation data")
        order = Order(chosen.source, [self.device], seed, None, lambda: f"scoring {where}")
        rounds = Rounds(self._prefetch, 1, chosen.most)
        dispatcher = self._dispatcher = Dispatcher(self._supervisor, order, rounds)
        try:
            dispatcher.allow(chosen.most)
            await self.thread.run(self._score, chosen, dispatcher)
            return True
        except _Stopped:
            if dispatcher.failure is None:
                return False
        except Exception as error:
            raise blame(error, f"validation ({where})")  # noqa: B904
        finally:
            await dispatcher.close()
        raise dispatcher.failure

    def _score(self, chosen: _Set, dispatcher: Dispatcher) -> None:
        (model, functions, is_copy, shown), supervisor = chosen.subject, self._supervisor
        seed, device = chosen.seed(self._setup, "validation"), self.device.where
        random = RandomStream(
            seed, supervisor.name, "validation", supervisor.out_of_patience, device
        )
        function = partial(functions[chosen.name], model)
        shards, is_stopped = shards_of(model), False
        with (
            showing(model, shown),
            nullcontext() if is_copy else borrowed(model, training_function(self._setup.recipe)),
            sparing_the_autocast_cache(),
            torch.no_grad(),
            closing(self._batches(dispatcher, chosen)) as batches,
            random.routed(),
        ):
            if chosen.weights is not None:
                model.load_state_dict(chosen.weights, strict=False)
            model.eval()
            with nullcontext() if shards is None else shards.scoring():
                try:
                    if chosen.is_custom:
                        with self._coordinator.alone():
                            chosen.means.add(_as_numbers(function(batches)), 1)
                    else:
                        self._add_losses(function, batches, chosen)
                except _Stopped:  # Other processes may still need this one's shards.
                    is_stopped = True
        if is_stopped:
            raise _Stopped

    def _add_losses(self, loss: Callable[[Any], Any], batches: Iterator[Any], chosen: _Set) -> None:
        means, totals, step = chosen.means, chosen.totals, chosen.step
        for batch in batches:
            try:
                _, scored = unpack(loss(batch), batch, read=False)
                if scored.weight:
                    with autocast(self._setup.recipe, self.device.where, on=False):
                        totals.add(scored.observations)
            except Exception as error:
                where = f"validation (replica 0's weights of step {step}) on {describe(batch)}"
                raise blame(error, where)  # noqa: B904
            if scored.weight:
                numbers = self.device.read(list(scored.scalars.values()))
                means.add(
                    dict(zip(scored.scalars, numbers, strict=True)), scored.weight, scored.labels
                )

    def _batches(self, dispatcher: Dispatcher, chosen: _Set) -> Generator[Any]:
        """Whoever takes a batch is under autocast until they take the next."""
        while (batches := dispatcher.take(0, lambda: None)) is not None:
            with autocast(self._setup.recipe, self.device.where):
                yield self.device.receive(batches[0])
            dispatcher.finish(0)
        if dispatcher.batches >= chosen.most:
            return
        if dispatcher.failure is not None or not dispatcher.exhausted:
            raise _Stopped
        if not dispatcher.batches and chosen.is_custom:  # Before it computes from no batches.
            raise chosen.source.emptiness()


async def _judge(score: Callable[..., Any], source: Any, policy: Policy) -> dict[str, float]:
    return _as_numbers(await score(policy, source))


def _no_function(*functions: object) -> None:
    pass


def _send_weights(shards: Shards) -> None:
    with torch.no_grad(), shards.scoring():
        pass


def _as_numbers(scores: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TypeError(
            f'score must return a dict of numbers, such as {{"auc": 0.9}}; got {describe(scores)}'
        ) from None
