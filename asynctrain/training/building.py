"""Starting the replicas of a run: their devices, threads, random streams and models."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from ..errors import blame
from ..events.bus import Bus
from ..loss import LossFunction
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.executor import Executor
from ..runtime.heap import keep_between_steps
from ..runtime.openmp import dismiss_team
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.team import Team
from .copies.copying import copy_model
from .copies.independence import CannotCopy
from .copies.losses import bypass_warning
from .gather import Gather
from .models import check_fits, claim_model
from .rate import Rate
from .recipe import Recipe, make_model
from .replica import Replica


async def build_replicas(
    recipe: Recipe, bus: Bus, devices: list[str], threads: int | None, seed: int | None
) -> list[Replica]:
    """Replica 0 gets the recipe's model, and the others get copies of it."""
    supervisor, team = bus.supervisor, bus.team
    dismiss_team()  # The loop's own, which the host may have left behind in preparing its data.
    gather = Gather(supervisor, team, len(devices))
    makers: list[tuple[Executor, RandomStream, partial[Replica]]] = []
    first = None
    # Every copy is made before any optimizer, whose function may add hooks to its own model.
    for index, name in enumerate(devices):
        number = team.rank * len(devices) + index
        thread = supervisor.executor(f"replica-{number}")
        await thread.run(set_thread_count, threads, len(devices))
        device = await thread.run(open_device, name, team.local_rank * len(devices) + index)
        thread.around, thread.keeps_its_team = device.working, True
        gather.devices.append(device)
        stream = partial(
            RandomStream,
            run=supervisor.name,
            part=f"replica {number}",
            gives_up=supervisor.out_of_patience,
            device=device.where,
        )
        random = await thread.run(stream, derive_seed(seed, "replica", number) if number else seed)
        # Every process builds the same model, down to what is in no state dict.
        building = await thread.run(stream, seed) if number and first is None else random
        model, loss = await thread.run(_build_model, recipe, first, device, building, bus, number)
        first = model if first is None else first
        make = partial(
            Replica,
            index=index,
            number=number,
            recipe=recipe,
            model=model,
            loss=loss,
            device=device,
            thread=thread,
            second_thread=supervisor.executor(f"replica-{number}-offload", last=True),
            random=random,
            bus=bus,
            gather=gather,
        )
        makers.append((thread, building, make))
    replicas: list[Replica] = []
    for thread, building, make in makers:
        replicas.append(await thread.run(_build_replica, make, building))
        supervisor.defer(partial(thread.submit, replicas[-1].close))
    if bus.replicas > 1:
        await replicas[0].thread.run(keep_between_steps)
    optimizers = [each.optimizer for each in replicas]
    bus.rate = rate = Rate(optimizers, bus.plugins.in_lockstep, needs_a_vote=team.size > 1)
    for replica in replicas:
        replica.rate = rate
    if seed is not None and len(replicas) > 1:
        supervisor.log().warning(
            "seeded replicas take turns at their forward and backward passes, since torch has one "
            "generator per process; leave out seed= to run them in parallel"
        )
    return replicas


def _build_model(
    recipe: Recipe,
    first: nn.Module | None,
    device: Device,
    random: RandomStream,
    bus: Bus,
    number: int,
) -> tuple[nn.Module, LossFunction]:
    try:
        with random.aside():
            model, loss = (
                (make_model(recipe), recipe.loss) if first is None else _copy(first, recipe, bus)
            )
            claim_model(bus.claims, model)
            model = model.to(device.where)
        if first is None and bus.team.size > 1:  # Before an optimizer can copy the weights.
            _start_together(bus.team, model, device)
        return model, loss
    except Exception as error:
        raise blame(error, f"the recipe, while replica {number} was built")  # noqa: B904


def _copy(first: nn.Module, recipe: Recipe, bus: Bus) -> tuple[nn.Module, LossFunction]:
    if warning := bypass_warning(recipe.loss, first):
        bus.supervisor.warn_once(warning)
    try:
        model, loss = copy_model(first, "replica", recipe.loss)
    except CannotCopy as error:
        raise CannotCopy(
            f"each replica needs a copy of the model, and {error}. Keep that out of the model, or "
            "use one replica in each process, with distributed=True"
        ) from error
    return model, loss


def _build_replica(make: partial[Replica], random: RandomStream) -> Replica:
    try:
        with random.aside():
            return make()
    except Exception as error:
        where = f"the recipe, while replica {make.keywords['number']} was built"
        raise blame(error, where)  # noqa: B904


def _start_together(team: Team, model: nn.Module, device: Device) -> None:
    """Give every process rank 0's weights, and choose what carries their sums."""
    named = (*model.named_parameters(), *model.named_buffers())
    own = {name: tensor.detach() for name, tensor in named if not is_lazy(tensor)}
    first = team.control.from_the_first(own)
    if faults := check_fits(own, first, dtypes=True):
        raise ValueError(f"rank 0 has another model than rank {team.rank}: {'; '.join(faults)}")
    for name, tensor in own.items() if team.rank else ():
        tensor.copy_(first[name])
    # NCCL refuses a GPU that two processes share.
    is_gpu = device.where.type == "cuda" and dist.is_nccl_available()
    gpus = team.control.gather(is_gpu and str(torch.cuda.get_device_properties(device.where).uuid))
    if all(gpus) and len(set(gpus)) == len(gpus):
        team.replicas.use_nccl()
