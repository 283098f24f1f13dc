"""Building the parts of a run, and handing each what it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..checkpoints.collector import Collector
from ..checkpoints.folders import Folders
from ..checkpoints.writer import Writer
from ..data.dispatcher import Dispatcher, Rounds
from ..data.inbox.ledger import Verdict
from ..data.inbox.source import InboxSource
from ..data.prefetch import Order
from ..data.progress import DataProgress, measure
from ..data.source import Source
from ..data.voting import VotingDispatcher
from ..distributed.coordinator import Coordinator, make_coordinator
from ..events.bus import Bus
from ..events.plugin_set import PluginSet
from ..events.scope import Services
from ..events.types import CheckpointDue
from ..rollouts.source import Learner, RolloutSource
from ..rollouts.versions import Versions
from ..runtime.randomness import derive_seed
from ..serving.server import Server
from ..serving.weights import LocalWeights
from ..storage import Location, give_up_when
from ..training.building import build_replicas
from ..training.rate import Rates
from ..training.recipe import optimizer_names, steps_by_epoch, training_function
from ..training.replica_set import ReplicaSet
from ..training.screening import Intake, Verdicts
from ..training.setup import Setup
from ..validation.scorer import Scorer
from ..validation.validator import Policy, Validator
from .agreement import DataSeed, agree_on_the_plan
from .alarms import Alarms
from .epochs import Epochs
from .lifecycle import Lifecycle
from .parking import Parking
from .plan import Plan
from .resuming import resume
from .revising import Reviser
from .run_events import RunEvents
from .saving import CollectiveSaver, Saver

PluginStates = Callable[[], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class Parts:
    replicas: ReplicaSet
    progress: DataProgress
    validator: Validator
    writer: Writer
    saver: Saver
    parking: Parking
    server: Server
    events: RunEvents
    epochs: Epochs
    reviser: Reviser
    alarms: Alarms
    resumed_from: Location | None


class Assembly:
    """What a run has before any of the user's code is called. `build` makes the rest."""

    def __init__(self, setup: Setup, plan: Plan, life: Lifecycle) -> None:
        self._setup, self._plan, self._life = setup, plan, life
        supervisor = self._supervisor = life.supervisor
        self.coordinator: Coordinator = make_coordinator(setup.rank, supervisor)
        self.rates = Rates(
            optimizer_names(setup.recipe), len(setup.devices), self.coordinator.needs_consensus
        )
        self.plugins = PluginSet(supervisor.claims, setup.replicas, setup.rank.number)
        self._folders = Folders(supervisor, plan.resume_from, writes=not setup.rank.number)
        self._is_savable = False
        self._steps = [0] * len(setup.devices)
        services = Services(
            replicas=setup.replicas,
            rank=setup.rank,
            rates=self.rates,
            steps=self._steps.copy,
            lock_folder=self._folders.reserve,
        )
        self.bus = Bus(supervisor, services)

    async def build(self, plugins_elsewhere: PluginStates | None) -> Parts:
        setup, plan, supervisor = self._setup, self._plan, self._supervisor
        bus, coordinator, plugins = self.bus, self.coordinator, self.plugins
        give_up_when(supervisor.out_of_patience)
        plan.source.begin(supervisor)
        await coordinator.join("fit")
        await plugins.resolve(setup.plugins)
        await bus.start(plugins.members)
        plan.source.tell("ready", bool(bus.hooks.on(CheckpointDue)))
        await agree_on_the_plan(coordinator, plan, plugins, len(setup.devices))
        if plan.source.is_one_shot and any(steps_by_epoch(setup.recipe, n) for n in self.rates):
            supervisor.warn_once(
                'this source has only one epoch, so with scheduler_interval="epoch" the rate will '
                "not change while it trains"
            )
        if isinstance(plan.source, RolloutSource):
            plan.source.check(
                plan.accumulate,
                len(setup.devices),
                plugins.syncs_independently,
                supervisor.warn_once,
            )
        if plugins.shard_plan is not None and coordinator.needs_consensus:
            if isinstance(plan.source, RolloutSource):
                raise ValueError(
                    "Rollouts play on a snapshot of the whole model, and under Sharding no process "
                    "has one. Use GradientAveraging(), or sample inside the update function"
                )
            await self._folders.check_shared(coordinator)
        # It is closed before the observers are drained, so that they hear of its last checkpoint.
        writer = Writer(bus, coordinator, self._folders)

        progress = DataProgress(plan.source, setup.seed, plan.accumulate, supervisor)
        pace = None if plugins.in_lockstep else plan.pace
        built = await build_replicas(
            setup,
            bus,
            coordinator,
            plugins,
            self.rates,
            self._steps,
            wake=progress.wake,
            pace=pace,
            intake=self._make_intake(),
        )
        thread = built[0].worker.thread
        replicas = await thread.run(ReplicaSet, built, training_function(setup.recipe), supervisor)
        progress.length, _ = await measure(plan.source, coordinator, thread)
        seed = await thread.run(DataSeed, coordinator, supervisor, plan, setup.seed)
        validator = await self._make_validator(replicas, writer)

        collector = Collector(
            {
                "plugins": plugins,
                "order_seed": seed,
                "data": progress,
                "replicas": replicas,
                "loss": replicas.loss_state,
                "rate": self.rates,
                "validation": validator,
            },
            [replicas, validator],
            lambda: (replicas.step, progress.epoch, validator.metrics, *replicas.counts),
        )
        resumed_from = await thread.run(
            resume, collector, replicas, progress, coordinator, self._folders, supervisor
        )
        if resumed_from and plan.goes_on:  # A stream is given as many epochs again.
            plan.epochs += progress.epochs_done

        make_saver = CollectiveSaver if coordinator.needs_consensus else Saver
        saver = make_saver(
            collector,
            writer,
            replicas,
            bus,
            coordinator,
            validator.reporting,
            plugins_elsewhere,
            plan.source.tell,
        )
        parking = Parking(self._life, progress, saver, bus, coordinator, replicas)
        server = Server(setup, supervisor, LocalWeights(replicas, parking.looks, supervisor))
        events = RunEvents(bus, replicas, saver, server)
        source = plan.source
        if isinstance(source, RolloutSource):
            versions = Versions(server.rollouts, parking.looks, supervisor)
            learner = Learner(supervisor, versions, replicas.first.steps, plan.max_steps)
            source = source.playing_for(learner)
        open_the_source = partial(
            self._open_the_source, source, replicas, progress, seed, collector
        )
        epochs = Epochs(
            plan, replicas, progress, open_the_source, parking, validator, events, bus, coordinator
        )
        reviser = Reviser(setup, replicas, bus, plugins, server)
        alarms = Alarms(
            self._life,
            bus,
            plan.source,
            replicas,
            progress,
            parking,
            validator,
            saver,
            writer,
            events,
        )
        return Parts(
            replicas,
            progress,
            validator,
            writer,
            saver,
            parking,
            server,
            events,
            epochs,
            reviser,
            alarms,
            resumed_from,
        )

    def _make_intake(self) -> Intake | None:
        source = self._plan.source
        if not isinstance(source, InboxSource):
            return None

        def tell(*fields: Any) -> None:
            source.tell("verdict", Verdict(*fields))

        return Intake(source.collate, source.batch_size, Verdicts(tell, self.plugins.in_lockstep))

    async def _make_validator(self, replicas: ReplicaSet, writer: Writer) -> Validator:
        plan, coordinator, scorer = self._plan, self.coordinator, None
        if plan.validations:
            sets = (plan.validations, plan.sources[1:], plan.prefetch)
            scorer = Scorer(self._supervisor, coordinator, self._setup, *sets)
            await scorer.open()
        is_inline = coordinator.needs_consensus
        policy = Policy(is_inline=is_inline, with_a_stand_in=plan.is_steered and not is_inline)
        return Validator(scorer, policy, replicas, self.bus, coordinator, writer)

    async def _open_the_source(
        self,
        source: Source,
        replicas: ReplicaSet,
        progress: DataProgress,
        seed: DataSeed,
        collector: Collector,
    ) -> Dispatcher:
        plan, epoch, steps = self._plan, progress.epoch, replicas.first.steps
        start = await replicas.thread.run(progress.find_the_start)
        if self._folders.reserved and not self._is_savable:
            self._is_savable = True
            await replicas.thread.run(collector.check_savable)
        size = plan.accumulate * (len(replicas.all) if self.plugins.in_lockstep else 1)
        order = Order(
            source,
            [replica.worker.device for replica in replicas.all],
            derive_seed(seed.value, "data", epoch),
            start,
            lambda: f"epoch {epoch}, with replica 0 at step {steps[0]}",
            size,
        )
        most = plan.max_steps - replicas.step
        ahead = plan.source.most_rounds_ahead
        prefetch = plan.prefetch if ahead is None else min(plan.prefetch, ahead * size)
        rounds = Rounds(prefetch, plan.accumulate, most, self.plugins.in_lockstep)
        arguments = (self._supervisor, order, rounds, replicas.track)
        if self.coordinator.needs_consensus:
            return VotingDispatcher(partial(self.rates.vote, self.coordinator.control), *arguments)
        return Dispatcher(*arguments)
