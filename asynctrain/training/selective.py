"""A backward pass that gives gradients to only some of the parameters."""

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy

from .gradients import Gradients


def backward_for(wanted: Gradients, everything: Gradients, value: Tensor) -> None:
    """Add to the gradients that are `wanted`, and leave the rest of `everything` as it is."""
    wanted.refresh()
    if not _has_custom_functions(value):
        if inputs := [p for p in wanted.parameters if p.requires_grad and not is_lazy(p)]:
            value.backward(inputs=inputs)
        return
    everything.refresh()
    others = {p: p.grad for p in set(everything.parameters).difference(wanted.parameters)}
    for parameter in others:
        parameter.grad = None
    try:
        value.backward()
    finally:
        for parameter, gradient in others.items():
            parameter.grad = gradient


def _has_custom_functions(value: Tensor) -> bool:
    """Such a function may hide parameters from the graph, as a reentrant checkpoint does.

    `backward(inputs=...)` would pass it by, and silently give those parameters no gradient.
    """
    waiting, seen = [value.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
