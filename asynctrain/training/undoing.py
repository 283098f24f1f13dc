"""Taking back what an update function has done, steps and all, when a sample proves bad."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..models.borrowing import back_up
from ..models.graph import LINKS, MANY, Graph
from ..models.members import named_tensors
from ..runtime.claims import live_models
from .optimizers import Optimization
from .replica import Replica


class Journal:
    """Make it at an update's start. Large tensors are copied only if they come to be written to.

    A table that is trained by sparse gradients is written to in every update, and only in a few
    rows. So of it, and of its optimizer's state, only those rows are kept, just before each step.
    """

    def __init__(self, replica: Replica) -> None:
        model, optimizations = replica.model, replica.optimizers.values()
        kinds = (nn.Embedding, nn.EmbeddingBag)
        tables: list[Any] = [m.weight for m in model.modules() if isinstance(m, kinds) and m.sparse]
        self._by_rows = {
            each: {table: [table, *_rows_of_the_state(each, table)] for table in tables}
            for each in optimizations
        }
        apart = {id(t) for own in self._by_rows.values() for group in own.values() for t in group}
        apart.update(map(id, (*live_models(), *model.modules())))

        def leads_on(node: Any) -> bool:
            is_long = isinstance(node, list | set) or hasattr(type(node), "maxlen")
            return not (
                id(node) in apart or isinstance(node, LINKS) or (is_long and len(node) > MANY)
            )

        roots: list[Any] = [replica.update_state, *named_tensors(model).values()]
        roots += [each.optimizer for each in optimizations]
        roots += [each.schedule.scheduler for each in optimizations]
        nodes = Graph(roots, leads_on).nodes
        back_up([node for key, node in nodes.items() if key not in apart], undo := ExitStack())
        for each in optimizations:
            undo.callback(setattr, each.schedule, "step", each.schedule.step)
            applies = each.rate.applies
            undo.callback(applies.__setitem__, replica.index, applies[replica.index])
        self._undo, self.rewind = undo, undo.close

    def before_a_step(self, optimization: Optimization) -> None:
        for table, tensors in self._by_rows[optimization].items():
            if table.grad is None:
                continue
            state = optimization.optimizer.state.get(table, {}).values()
            # A sparse momentum moves the rows of earlier updates too.
            is_local = table.grad.is_sparse and not any(getattr(e, "is_sparse", 0) for e in state)
            rows = table.grad.coalesce().indices()[0] if is_local else slice(None)
            for tensor in tensors:
                self._undo.callback(tensor.data.__setitem__, rows, tensor.data[rows].clone())


def _rows_of_the_state(optimization: Optimization, table: Tensor) -> list[Tensor]:
    state = optimization.optimizer.state.get(table, {}).values()
    return [
        e for e in state if isinstance(e, Tensor) and not e.is_sparse and e.shape == table.shape
    ]
