"""Starting the replicas of a process: their workers, random streams, models and optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from ..distributed.coordinator import Coordinator
from ..distributed.replica_group import ReplicaGroup
from ..errors import blame
from ..events.bus import Bus
from ..events.plugin_set import PluginSet
from ..metrics import is_metric_object
from ..models.base import keep_out_of_the_base
from ..models.copying import copy_model
from ..models.criteria import move_criteria, with_criteria_on
from ..models.drawn import DrawnTensors
from ..models.independence import CannotCopy
from ..models.losses import bypass_warning, held_by
from ..models.members import check_has_values, claim_model
from ..runtime.openmp import release_openmp_threads
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from ..runtime.torch_compat import prepare_for_tracing
from ..sharding.building import shard
from .context import Peers
from .optimization import Shared
from .rate import Rates
from .recipe import Name, make_model, training_function
from .replica import Replica
from .screening import Intake
from .setup import Setup
from .worker import Worker

Pace = Callable[[list[int], list[int]], int]


async def build_replicas(
    setup: Setup,
    bus: Bus,
    coordinator: Coordinator,
    plugins: PluginSet,
    rates: Rates,
    steps: list[int],
    *,
    wake: Callable[[], None],
    pace: Pace | None = None,
    intake: Intake | None = None,
) -> list[Replica]:
    """Replica 0 gets the recipe's model, and the others get copies of it.

    Each counts its updates in `steps`. `wake` is called when a replica that a hook has parked may
    go on. Replicas that are not in lock-step have a `pace`, which says where a schedule is, from
    how many updates each has made and how often it has used the schedule's optimizer.
    """
    supervisor, count = bus.supervisor, len(setup.devices)
    if plugins.shard_plan is not None:
        _check_for_shards(setup)
    release_openmp_threads()  # The loop's own, which the host may have left in preparing its data.
    workers = [Worker(supervisor, i, coordinator.rank * count + i, wake) for i in range(count)]
    for worker, device in zip(workers, setup.devices, strict=True):
        place = coordinator.local_rank * count + worker.index
        await worker.start(device, place, setup.threads, count)
    if (plugins.shard_plan or setup.recipe.compile) and not workers[0].device.is_async:
        prepare_for_tracing()
    group = ReplicaGroup(supervisor, coordinator, [worker.device for worker in workers])
    peers = Peers(bus, rates, group, pace is None, plugins.averages_gradients, steps)

    # Every copy is made before any optimizer, whose function may add hooks to its own model.
    builders = [_Builder(setup, supervisor, worker) for worker in workers]
    await workers[0].thread.run(builders[0].make_model, coordinator, plugins)
    first_on = {workers[0].device.where: builders[0]}
    for worker, builder in zip(workers[1:], builders[1:], strict=True):
        # A copy shares the frozen base of the replica that it is made from, if it is on its device.
        source = first_on.setdefault(worker.device.where, builder)
        await worker.thread.run(builder.copy_model, builders[0] if source is builder else source)
    replicas, applies = [], {name: [0] * count for name in rates}
    for worker, builder in zip(workers, builders, strict=True):
        index, shared = worker.index, {}
        for name, counts in applies.items():
            own_pace = pace and partial(_pace_of, pace, peers.steps, counts, index)
            shared[name] = Shared(index, rates[name], counts, own_pace)
        replicas.append(await worker.thread.run(builder.make_replica, peers, shared, intake))
        supervisor.defer(partial(worker.thread.submit, replicas[-1].optimizers.gradients.drop))
    for name, rate in rates.items():
        rate.start([replica.optimizers.bare[name] for replica in replicas], peers.in_lockstep)

    if setup.seed is not None and count > 1 and not builders[0].may_go_aside:
        supervisor.log().warning(
            "with autocast, compile= or an accelerator, seeded replicas take turns at their "
            "forward and backward passes; leave out seed= to run them in parallel"
        )
    return replicas


def _check_for_shards(setup: Setup) -> None:
    if len(setup.devices) > 1:
        raise ValueError(
            "Sharding divides the model among processes, each of which has one replica. Leave out "
            "replicas=, pass distributed=True, and start more processes with torchrun"
        )
    if setup.recipe.compile and setup.replicas > 1:
        raise ValueError("compile= does not work with Sharding; leave it out")


def _syncs_by_itself(model: nn.Module, plugins: PluginSet) -> bool:
    """Whether it, or a plugin of every rank, has what would act alone without a default group."""
    everywhere = [p for p in plugins.members if not getattr(p.entry, "first_rank_only", False)]
    held = held_by([handler.function for each in everywhere for handler in each.handlers], model)
    found = (*model.modules(), *held.nodes.values())
    return any(isinstance(each, nn.SyncBatchNorm) or is_metric_object(each) for each in found)


def _pace_of(pace: Pace, steps: list[int], applies: list[int], updating: int) -> int:
    return pace([step + (index == updating) for index, step in enumerate(steps)], list(applies))


class _Builder:
    """The stages of building one replica. Each is called on its worker's thread."""

    _model: nn.Module
    _random: RandomStream
    _building: RandomStream

    def __init__(self, setup: Setup, supervisor: Supervisor, worker: Worker) -> None:
        self._recipe, self._seed = setup.recipe, setup.seed
        self._function = training_function(setup.recipe)
        self._supervisor, self._worker = supervisor, worker
        has_rivals = setup.seed is not None and len(setup.devices) > 1
        is_plain = not (worker.device.is_async or setup.recipe.autocast or setup.recipe.compile)
        self.may_go_aside = has_rivals and is_plain

    def make_model(self, coordinator: Coordinator, plugins: PluginSet) -> None:
        self._open_streams()
        device, plan = self._worker.device.where, plugins.shard_plan
        with self._users_code():
            drawn = DrawnTensors(has_a_seed=self._seed is not None)
            with drawn.following():
                model = make_model(self._recipe)
            random_ones = drawn.names(model)
            if plan is None:
                self._adopt(model)
                coordinator.broadcast_model(model, device)  # Before an optimizer can copy weights.
                coordinator.keep_the_default_group(partial(_syncs_by_itself, model, plugins))
            else:
                claim_model(self._supervisor.claims, model, parts=False)
                with drawn.counting():
                    shard(model, plan, coordinator, device, seeded=self._seed is not None)
                self._model, random_ones = model, random_ones + drawn.names(model)
            keep_out_of_the_base(model, coordinator.control.broadcast(random_ones))
            move_criteria(
                [self._function, self._recipe.loss, self._recipe.validation_loss], model, device
            )

    def copy_model(self, source: "_Builder") -> None:
        self._open_streams()
        if warning := bypass_warning(source._function, source._model):
            self._supervisor.warn_once(warning)
        with self._users_code():
            try:
                model, self._function = copy_model(source._model, "replica", source._function)
            except CannotCopy as error:
                raise CannotCopy(
                    f"each replica needs a copy of the model, and {error}. Keep that out of the "
                    "model, or use one replica in each process, with distributed=True"
                ) from error
            self._adopt(model)
            if source._worker.device.where != (device := self._worker.device.where):
                self._function = with_criteria_on(device, self._function, model)

    def make_replica(
        self, peers: Peers, shared: dict[Name, Shared], intake: Intake | None
    ) -> Replica:
        with self._users_code():
            return Replica(
                self._recipe,
                self._model,
                self._function,
                self._worker,
                self._random,
                peers,
                shared,
                intake,
            )

    def _open_streams(self) -> None:
        worker, supervisor, seed = self._worker, self._supervisor, self._seed
        where = (supervisor.name, f"replica {worker.number}", supervisor.out_of_patience)
        own_seed = derive_seed(seed, "replica", worker.number) if worker.number else seed
        self._random = self._building = RandomStream(own_seed, *where, worker.device.where)
        self._random.lodges, self._random.may_go_aside = True, self.may_go_aside
        supervisor.defer(partial(worker.thread.submit, self._random.move_out))
        # Every process builds the same model, down to what is in no state dict.
        if worker.number and not worker.index:
            self._building = RandomStream(seed, *where, worker.device.where)

    def _adopt(self, model: nn.Module) -> None:
        check_has_values(model)
        claim_model(self._supervisor.claims, model)
        self._model = model.to(self._worker.device.where)

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        try:
            with self._building.aside():
                yield
        except Exception as error:
            raise blame(error, f"the recipe, while replica {self._worker.number} was built")  # noqa: B904
