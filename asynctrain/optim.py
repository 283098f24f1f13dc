"""`DeltaOptimizer`, which is a chain of stages, and the classes for writing a stage."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .errors import is_plain

StageFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHAIN = "DeltaOptimizer(model.parameters(), Adam(), LearningRate(1e-3))"
# These torch.optim options would be silently ignored without the stage that reads each of them.
_READ_BY = {"lr": "LearningRate", "weight_decay": "L2", "momentum": "Momentum", "betas": "Adam"}


class DeltaGroup:
    """A set of weights and their deltas, which a stage updates together.

    The weights share a parameter group, device, dtype and step count. Change the deltas with
    `scale`, `add` and `replace`. Only the tensors from `state` may be modified in place.

    Attributes:
        weights: The parameters. A complex one appears as pairs of real numbers.
        original_deltas: The gradients, made dense and at least float32.
        step: The number of updates in which these weights had a gradient, including this one.
        options: The running stage's options, with this parameter group's values.
    """

    options: Mapping[str, Any]

    def __init__(
        self, parameters: list[Tensor], states: list[dict[str, Any]], param_group: dict[str, Any]
    ) -> None:
        self.step: int = states[0]["step"]
        self.weights, self._dtype = parameters, _working_dtype(parameters[0])
        gradients = [p.grad.to_dense() for p in parameters if p.grad is not None]
        if parameters[0].is_complex():
            self.weights = [torch.view_as_real(parameter) for parameter in parameters]
            gradients = [torch.view_as_real(gradient.resolve_conj()) for gradient in gradients]
        self.original_deltas = [gradient.to(self._dtype) for gradient in gradients]
        self._states, self._param_group = states, param_group
        self._deltas, self._factor, self._fresh = self.original_deltas, 1.0, False

    @property
    def deltas(self) -> list[Tensor]:
        """The current deltas. Do not modify them: they may be the gradients or a stage's state."""
        if self._factor != 1:
            if self._fresh:
                torch._foreach_mul_(self._deltas, self._factor)
            else:
                self._deltas = list(torch._foreach_mul(self._deltas, self._factor))
            self._factor, self._fresh = 1.0, True
        return self._deltas

    def scale(self, factor: float) -> None:
        """Multiply the deltas by a number.

        The multiplication is deferred, so it costs nothing unless a later stage reads the deltas.

        Args:
            factor: The number to multiply by.
        """
        self._factor *= float(factor)

    def add(self, tensors: Sequence[Tensor], factor: float = 1.0) -> None:
        """Add `factor * tensors` to the deltas.

        Args:
            tensors: One tensor for each weight.
            factor: The number to multiply them by.
        """
        deltas = self.deltas
        if self._fresh:
            torch._foreach_add_(deltas, list(tensors), alpha=factor)
        else:
            self.replace(torch._foreach_add(deltas, list(tensors), alpha=factor), fresh=True)

    def replace(self, deltas: Sequence[Tensor], *, fresh: bool = False) -> None:
        """Set the deltas.

        Args:
            deltas: One tensor for each weight, of that weight's shape.
            fresh: Whether nothing else refers to these tensors. Later stages may then overwrite
                them, which saves an allocation.

        Raises:
            ValueError: The number of deltas, or the shape of one, is wrong.
            TypeError: A delta is not a tensor.
        """
        if len(deltas) != len(self.weights):
            raise ValueError(
                f"the stage {self._stage} must give one delta for each of the group's "
                f"{len(self.weights)} weights; got {len(deltas)}"
            )
        for weight, delta in zip(self.weights, deltas, strict=True):
            if not isinstance(delta, Tensor):
                raise TypeError(
                    f"the stage {self._stage} must return the new delta as a tensor, also after "
                    f"changing it in place; got {type(delta).__name__}"
                )
            if delta.shape != weight.shape:
                raise ValueError(
                    f"the stage {self._stage} must return a delta of its weight's shape, "
                    f"{tuple(weight.shape)}; got {tuple(delta.shape)}"
                )
        self._deltas = [delta.to(self._dtype) for delta in deltas]
        self._factor, self._fresh = 1.0, fresh

    def state(self, name: str, fill: float = 0.0) -> list[Tensor]:
        """Return state that the running stage keeps between steps, and that is checkpointed.

        Args:
            name: The name of the state. Each stage in the chain has its own names.
            fill: The value that a tensor is filled with when it is first created.

        Returns:
            One tensor for each weight, of that weight's shape, to be modified in place.
        """
        key = f"{self._position}.{name}"
        for state, weight in zip(self._states, self.weights, strict=True):
            if key not in state:
                state[key] = torch.full_like(weight, fill, dtype=self._dtype)
        return [state[key] for state in self._states]

    def _enter(self, position: int, stage: "Stage", keys: Mapping[str, str]) -> None:
        self._position, self._stage = position, stage.name
        self.options = {name: self._param_group[key] for name, key in keys.items()}

    def _subtract(self) -> None:
        torch._foreach_sub_(self.weights, self._deltas, alpha=self._factor)


class Stage(ABC):
    """The base class for one step in the chain of a `DeltaOptimizer`.

    Subclasses implement `apply`. Keep anything that changes in `group.state` and not on the stage,
    so that one instance can serve many optimizers.

    Args:
        **defaults: The stage's options and their values, which each parameter group may override.
    """

    defaults: Mapping[str, Any] = {}

    def __init__(self, **defaults: Any) -> None:
        self.defaults = {name: self.check(name, value) for name, value in defaults.items()}

    @property
    def name(self) -> str:
        """The name of this stage in errors and state dicts, which is its class's name."""
        return type(self).__name__

    def check(self, option: str, value: Any) -> Any:
        """Validate an option. Override this to raise an error for a bad value.

        It is called for the stage's defaults, and for the values of a parameter group that is
        added.

        Args:
            option: The option's name.
            value: The value that was given.

        Returns:
            The value to store. The base class returns `value` unchanged.
        """
        return value

    @abstractmethod
    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        """Compute the new deltas, and set them with each group's `scale`, `add` or `replace`.

        This method must return None.

        Args:
            groups: The groups, which together hold every weight that has a gradient.
        """


class DeltaOptimizer(Optimizer):
    """An optimizer that passes the gradients through a chain of stages.

    The gradient is the first delta, each stage turns the delta into a new one, and the last delta
    is subtracted from the weight. The stages' options are the keys of the parameter groups. If two
    stages have an option of the same name, such as `eps`, the second one's key is `eps_2`.

    Args:
        params: The parameters or parameter groups, as for any torch optimizer.
        *stages: Each is a `Stage`, or a function `(weight, original_delta, delta) -> delta`.

    Raises:
        TypeError: A stage is neither of those.
        ValueError: A parameter group is invalid, as described in `add_param_group`.
    """

    def __init__(self, params: ParamsT, *stages: Stage | StageFunction) -> None:
        self._chain: list[tuple[Stage, dict[str, str]]] = []
        defaults: dict[str, Any] = {}
        uses: Counter[str] = Counter()
        for given in stages:
            stage = given if isinstance(given, Stage) else _Function(given)
            uses.update(stage.defaults.keys())
            keys = {n: n if uses[n] == 1 else f"{n}_{uses[n]}" for n in stage.defaults}
            defaults |= {keys[name]: value for name, value in stage.defaults.items()}
            self._chain.append((stage, keys))
        defaults["stages"] = ", ".join(stage.name for stage, _ in self._chain)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_chain": self._chain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._explain_missing_rate()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, after each stage has checked the group's options.

        Args:
            param_group: A dict with "params", and any options that differ from the defaults.

        Raises:
            ValueError: The group has stages of its own, or it sets `lr`, `weight_decay`, `momentum`
                or `betas` and no stage reads that option.
        """
        if isinstance(param_group, dict):  # Leave any other type for torch to reject.
            self._check_keys(param_group)
            for stage, keys in self._chain:
                for name, key in keys.items():
                    if key in param_group:
                        param_group[key] = stage.check(name, param_group[key])
        super().add_param_group(param_group)
        self._explain_missing_rate()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        If a stage raises, no weight has changed, but the step counts and earlier stages' state
        have.

        Args:
            closure: A function that computes the gradients and returns the loss.

        Returns:
            The result of `closure`, or None without one.

        Raises:
            TypeError: A parameter is sparse, or a stage's `apply` returned a value.
            ValueError: A parameter group is invalid, as described in `add_param_group`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            if groups := [group for each in self.param_groups for group in self._begin(each)]:
                for position, (stage, keys) in enumerate(self._chain):
                    for group in groups:
                        group._enter(position, stage, keys)
                    if stage.apply(groups) is not None:
                        raise TypeError(
                            f"{stage.name}.apply must return None; hand new deltas to "
                            "group.replace(deltas)"
                        )
                for group in groups:
                    group._subtract()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the options and state of an optimizer with the same stages.

        Args:
            state_dict: A result of `state_dict`.

        Raises:
            ValueError: The saved stages differ in name or order, or the parameter groups differ in
                number or size.
        """
        saved: dict[str, Any] = {}

        def check(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            theirs = state_dict["param_groups"][0].get("stages", "none: another optimizer's")
            if theirs != self.defaults["stages"]:
                raise ValueError(
                    f"the saved state is of the stages ({theirs}), and this optimizer has "
                    f"({self.defaults['stages']}). Use the same chain, or load the weights alone"
                )
            saved.update(state_dict)
            indices = {index for group in saved["param_groups"] for index in group["params"]}
            return saved | {"state": {k: v for k, v in saved["state"].items() if k not in indices}}

        def copy_state(_: Optimizer) -> None:
            # torch would share the source's tensors, or round them to a half-precision weight's
            # dtype, so it was not given them.
            for group, source in zip(self.param_groups, saved["param_groups"], strict=True):
                for weight, index in zip(group["params"], source["params"], strict=True):
                    for key, value in saved["state"].get(index, {}).items():
                        if isinstance(value, Tensor):
                            value = value.to(weight.device, _working_dtype(weight), copy=True)
                        self.state[weight][key] = value

        # As hooks, these run after the user's pre-hooks and before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(copy_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _begin(self, param_group: dict[str, Any]) -> list[DeltaGroup]:
        """Count a step for each parameter that has a gradient, and sort those into groups."""
        self._check_keys(param_group)
        alike: defaultdict[object, tuple[list[Tensor], list[dict[str, Any]]]]
        alike = defaultdict(lambda: ([], []))
        for parameter in param_group["params"]:
            if parameter.grad is not None:
                if parameter.layout is not torch.strided:
                    raise TypeError(
                        f"DeltaOptimizer updates dense parameters, and one is {parameter.layout}. "
                        "Make it dense, or train it with torch.optim.SGD"
                    )
                state = self.state[parameter]
                state["step"] = step = state.get("step", 0) + 1
                parameters, states = alike[parameter.device, parameter.dtype, step]
                parameters.append(parameter)
                states.append(state)
        return [DeltaGroup(*lists, param_group) for lists in alike.values()]

    def _check_keys(self, group: dict[str, Any]) -> None:
        if group.get("stages", self.defaults["stages"]) != self.defaults["stages"]:
            raise ValueError(
                "all parameter groups share one chain of stages. Give a group options of its own "
                'instead, as in {"params": biases, "weight_decay": 0.0}'
            )
        for key, stage in _READ_BY.items():
            # A decay or momentum of 0 needs no stage, but ignoring `lr=0` would train the group.
            if key in group and key not in self.defaults and (group[key] or key == "lr"):
                raise ValueError(
                    f"a parameter group sets {key}, which none of the stages "
                    f"({self.defaults['stages']}) reads. Add the stage {stage} to the chain"
                )

    def _explain_missing_rate(self) -> None:
        if "lr" not in self.defaults:
            self.param_groups[:] = [
                group if isinstance(group, _GroupWithoutRate) else _GroupWithoutRate(group)
                for group in self.param_groups
            ]


class _GroupWithoutRate(dict[str, Any]):
    """A parameter group that explains its missing "lr", which every scheduler tries to read."""

    def __missing__(self, key: str) -> Any:
        if key == "lr":
            raise ValueError(
                f"the stages ({self['stages']}) have no learning rate to schedule or set. Add a "
                f"LearningRate stage, as in {_CHAIN}"
            )
        raise KeyError(key)


class _Function(Stage):
    """Adapts a function `(weight, original_delta, delta) -> delta` to the `Stage` interface."""

    def __init__(self, function: StageFunction) -> None:
        self._function = function
        if isinstance(function, type) or not is_plain(function, 3):
            raise TypeError(
                "each stage is an argument of its own, and is a Stage instance or a plain function "
                f"(weight, original_delta, delta) -> delta, as in {_CHAIN}; got {function!r}"
            )

    @property
    def name(self) -> str:
        function = getattr(self._function, "func", self._function)
        return getattr(function, "__name__", type(function).__name__)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            rows = zip(group.weights, group.original_deltas, group.deltas, strict=True)
            # Pass copies, so that in-place changes reach neither `.grad` nor another stage's state.
            group.replace([self._function(w, first.clone(), d.clone()) for w, first, d in rows])


def _working_dtype(weight: Tensor) -> torch.dtype:
    """Return at least float32, since in half precision `eps` and small squares round to 0."""
    return torch.promote_types(weight.dtype.to_real(), torch.float32)
