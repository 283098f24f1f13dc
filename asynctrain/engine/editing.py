"""An edit of the replicas from outside, while they are parked. It is made whole, or undone."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..errors import StateError, blame
from ..events.context import Context
from ..events.plugin import Plugin
from ..events.plugin_set import Registered
from ..events.types import Revised
from ..models.borrowing import back_up
from ..models.graph import Graph
from ..models.losses import held_by, own_state
from ..models.members import fingerprint_of
from ..models.memory import has_the_same_bits, is_dense, keep
from ..models.showing import has_modes, start_from_here
from ..models.turns import Building
from ..runtime.claims import live_models
from ..runtime.randomness import RandomStream, derive_seed
from ..training.replica import Replica

if TYPE_CHECKING:
    from .session import Session


async def edit(session: "Session", function: Callable[[Context], object], call: str) -> None:
    """Every replica draws the same random numbers, so that new layers start out equal."""
    replicas, changed, sync = session.replicas, set[str](), session.plugins.sync
    seed = derive_seed(session.setup.seed, "edit", *session.position()) or secrets.randbits(56)
    undo = await replicas.thread.run(_back_up, session)
    try:
        for replica in replicas.all:
            changed |= await replica.thread.run(_edit_one, replica, function, seed)
        follows_edits = sync is None or sync.has_a_hook_on(Revised)
        if changed and sync and not (follows_edits or session.plugins.averages_gradients):
            raise StateError(
                f"{sync.name} would take the weights of {call} for training's progress, and may "
                "scale or undo them, since it has no hook on Revised. For a RemoteServer, start a "
                "new server with those weights"
            )
    except Exception as cause:
        error = blame(cause, f"{call} (replica {replica.number}, step {replica.step})")
        try:
            await replicas.thread.run(undo.close)
        except Exception as second:
            session.supervisor.fail(blame(second, f"the undoing of {call}"))
            raise
        error.add_note("asynctrain: the edit has been undone, and the run goes on")
        raise error  # noqa: B904
    await replicas.thread.run(undo.pop_all)  # The copies are freed there.
    await announce(session, restored=False, changed=frozenset(changed))


def _back_up(session: "Session") -> ExitStack:
    """Of all that the replicas' models, optimizers and losses hold, but for other runs' models."""
    roots, in_the_loss = list[Any]([session.rates]), list[Any]()
    for replica in session.replicas.all:
        roots += [replica.model, replica.update_state, *own_state(replica.function, replica.model)]
        roots += [(each.optimizer, each.schedule.scheduler) for each in replica.optimizers.values()]
        in_the_loss += held_by([replica.function], replica.model).nodes.values()
    others = set(map(id, live_models())) - set(map(id, roots))
    graph = Graph(roots, lambda node: id(node) not in others)
    settings = [n for n in in_the_loss if id(n) not in graph.nodes and not isinstance(n, Tensor)]
    back_up([*graph.nodes.values(), *settings], undo := ExitStack())
    return undo


def _edit_one(replica: Replica, function: Callable[[Context], object], seed: int) -> set[str]:
    """Returns the names of the tensors that it has changed, added or removed."""
    supervisor, model, device = replica.supervisor, replica.model, replica.device.where
    known, before = set(model.parameters()), _describe_tensors(model)
    ctx = Context(Registered("run.edit", Plugin(), [], key="run.edit"), replica.scope.place)
    random = RandomStream(seed, supervisor.name, "an edit", supervisor.out_of_patience, device)
    with Building(supervisor.out_of_patience), random.routed():
        returned = function(ctx)
    if hasattr(returned, "__await__"):
        getattr(returned, "close", bool)()
        raise TypeError("the function given to run.edit must not be async: it runs on a thread")
    groups = [group for each in replica.bare_optimizers.values() for group in each.param_groups]
    held = known.union(*(group["params"] for group in groups))
    if names := [n for n, p in model.named_parameters() if p.requires_grad and p not in held]:
        raise ValueError(
            f"the edit has added {names[0]}, which no optimizer holds, so it would not be trained. "
            "Call ctx.optimizer.add_param_group in the edit, or set requires_grad to False"
        )
    replica.gradients.refresh()  # That refuses what another replica has too.
    after = _describe_tensors(model)
    changed = {name for name in before | after if not _is_same(before.get(name), after.get(name))}
    for optimizer in filter(has_modes, replica.bare_optimizers.values()):
        for parameter in (p for name, p in model.named_parameters() if name in changed):
            start_from_here(optimizer, parameter)
    return changed


def _describe_tensors(model: nn.Module) -> dict[str, Tensor | str]:
    """Each parameter and buffer as it is now, or else something that differs if its values do."""
    return {
        name: keep(tensor.detach()) if is_dense(tensor) else fingerprint_of([tensor])
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def _is_same(one: Tensor | str | None, other: Tensor | str | None) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return has_the_same_bits(one, other)
    return type(one) is type(other) and one == other


async def announce(session: "Session", **fields: Any) -> None:
    replicas = session.replicas
    replicas.revision += 1
    session.serving.clear()
    try:
        for each in replicas.all:
            event = Revised(
                replica=each.number, step=each.step, revision=replicas.revision, **fields
            )
            await each.thread.run(each.emit, event)
    except Exception as error:
        session.supervisor.fail(error)
        raise
