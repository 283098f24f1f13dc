"""Starting the replicas of a run: their devices, threads, random streams and models."""

from functools import partial

from torch import nn

from ..errors import blame
from ..events.bus import Bus
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.randomness import RandomStream, derive_seed
from .gather import Gather
from .models import claim_model, copy_model
from .rate import Rate
from .recipe import Recipe, make_model
from .replica import Replica


async def build_replicas(
    recipe: Recipe, bus: Bus, devices: list[str], threads: int | None, seed: int | None
) -> list[Replica]:
    """Replica 0 gets the recipe's model, and the others get copies of it."""
    supervisor = bus.supervisor
    gather = Gather(supervisor, len(devices))
    replicas: list[Replica] = []
    for index, name in enumerate(devices):
        thread = supervisor.executor(f"replica-{index}")
        await thread.run(set_thread_count, threads, len(devices))
        device = await thread.run(open_device, name, index)
        thread.around = device.working
        gather.devices.append(device)
        own_seed = derive_seed(seed, "replica", index) if index else seed
        random = await thread.run(RandomStream, own_seed, supervisor.out_of_patience, device.where)
        make = partial(
            Replica,
            index=index,
            recipe=recipe,
            device=device,
            thread=thread,
            second_thread=supervisor.executor(f"replica-{index}-offload", last=True),
            random=random,
            bus=bus,
            gather=gather,
        )
        first = replicas[0].model if replicas else None
        replicas.append(await thread.run(_build, make, recipe, first, device, random, bus, index))
        supervisor.defer(partial(thread.submit, replicas[-1].gradients.clear))
    bus.rate = rate = Rate([each.optimizer for each in replicas], bus.plugins.in_lockstep)
    for replica in replicas:
        replica.rate = rate
    if seed is not None and len(replicas) > 1:
        supervisor.log().warning(
            "seeded replicas take turns at their forward and backward passes, since torch has one "
            "generator per process; leave out seed= to run them in parallel"
        )
    return replicas


def _build(
    make: partial[Replica],
    recipe: Recipe,
    first: nn.Module | None,
    device: Device,
    random: RandomStream,
    bus: Bus,
    index: int,
) -> Replica:
    try:
        with random:
            model = make_model(recipe) if first is None else copy_model(first)
            claim_model(bus.claims, model)
            return make(model=model.to(device.where))
    except Exception as error:
        raise blame(error, f"the recipe, while replica {index} was built")  # noqa: B904
