"""What an update function is given, and the checks of how it uses that."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..batch import describe
from ..errors import Aborted, StateError, blame
from ..loss import LossFunction, as_scalars
from ..runtime.devices import Device
from ..runtime.supervisor import Supervisor
from .accumulator import Accumulator, Pending
from .applier import Applier, Outcome
from .draws import Draws
from .lockstep import Lockstep, TrialOver
from .optimization import Optimization
from .optimizers import Optimizers
from .passes import Passes
from .recipe import UPDATE, Name, check_name
from .worker import UpdateInProgress


class Tools(NamedTuple):
    """The parts of a replica that an `Update` works with."""

    model: nn.Module
    number: int
    device: Device
    state: dict[str, Any]
    current: UpdateInProgress
    passes: Passes
    optimizers: Optimizers
    accumulator: Accumulator
    applier: Applier
    lockstep: Lockstep
    supervisor: Supervisor
    is_custom: bool


class Update:
    """What a recipe's `update` function is given, on the replica's thread, for one update.

    Attributes:
        model: The replica's live model.
        batches: This update's batches, on the device. There are `accumulate` of them at most.
        has_data: False if the replica has run out of data, and `batches` are copies of another's.
            It then makes the same calls, but its losses are not called and have no weight.
        step: The number of this update, from 1.
        epoch: The number of the epoch, from 1.
        replica: The replica's number, from 0.
        optimizers: The replica's live optimizers, by name. One without a name is under None.
        state: A dict of the function's own, for this replica. Checkpoints keep it.
    """

    def __init__(self, tools: Tools, batches: tuple[Any, ...], draws: Draws | None) -> None:
        current = tools.current
        self.model: Any = tools.model
        self.batches, self.has_data = batches, bool(current.batches)
        self.step, self.epoch, self.replica = current.step, current.epoch, tools.number
        self.optimizers: Mapping[Name, Optimizer] = tools.optimizers.bare
        self.state = tools.state
        self._tools, self._draws = tools, draws
        self._is_open = False
        self._failure: BaseException | None = None

    def backward(
        self, loss: LossFunction, optimizer: str | None = None, batches: Iterable[Any] | None = None
    ) -> None:
        """Compute the gradients of a mean loss. A second call before `apply` adds to them.

        The batches count by their weights, the loss runs under the recipe's autocast, and the
        gradients are unscaled when this returns. They are this replica's own until `apply`.

        Args:
            loss: A function `(model, batch)` that returns a mean as a tensor, or a `Loss`.
            optimizer: The name of the one whose parameters get gradients. By default, all do.
            batches: A list of batches to use in place of this update's.

        Raises:
            ValueError: If the recipe has no optimizer of that name.
            StateError: If it shares a parameter with another whose gradients are still unapplied.
        """
        self._do("backward", loss, optimizer, batches)

    def apply(self, optimizer: str | None = None) -> Outcome:
        """Send `GradientsReady`, and so sync. Then check, clip, step and schedule.

        The gradients stay readable until that optimizer's next `backward`.

        Args:
            optimizer: The name of the one to step. By default, each that has unapplied gradients.

        Returns:
            The `loss` and `metrics` behind the gradients, and whether the step was `skipped`.

        Raises:
            ValueError: If the recipe has no optimizer of that name.
            StateError: If no `backward` has come before it, or the optimizer needs a closure.
        """
        outcome: Outcome = self._do("apply", None, optimizer, None)
        return outcome

    def minimize(
        self, loss: LossFunction, optimizer: str | None = None, batches: Iterable[Any] | None = None
    ) -> Outcome:
        """`backward`, and then `apply`. It also drives an optimizer that needs a closure.

        It takes the arguments of `backward`, and returns what `apply` does. For an optimizer such
        as L-BFGS, each evaluation sends `GradientsReady`, and the first one's loss is returned.
        """
        outcome: Outcome = self._do("minimize", loss, optimizer, batches)
        return outcome

    def record(self, **scalars: float | Tensor) -> None:
        """Add numbers of your own to this update's metrics, which every logger and tracker writes.

        Raises:
            TypeError: If a value is not a number, or a tensor of one.
            ValueError: If a name is "loss", "lr" or "grad_norm".
        """
        checked = as_scalars(scalars)
        if self.has_data and not self._tools.current.is_a_trial:
            self._tools.current.recorded |= checked

    def _do(self, method: str, loss: Any, name: Name, given: Iterable[Any] | None) -> Any:
        """Check a call, and make it without the generator, which the function holds otherwise."""
        tools, draws = self._tools, self._draws
        optimizers = tools.optimizers
        if not self._is_open:
            raise self._failure or StateError(
                f"update.{method} can be called only by the update function itself, while it runs: "
                "not by a loss or a hook, and not after it has returned"
            )
        if tools.is_custom and tools.supervisor.aborted:  # The function may loop for ever.
            raise Aborted
        only = None if name is None else optimizers[check_name(name, optimizers)[0]]
        call = f"update.{method}()" if name is None else f"update.{method}(optimizer={name!r})"
        if method != "apply" and not callable(loss):
            raise TypeError(
                "the loss must be a function (model, batch), which is called for each batch, as in "
                f"update.minimize(lambda model, batch: ...); got {describe(loss)}"
            )
        batches = self.batches if given is None else self._stage(given)
        if not self.has_data or tools.current.is_skipped:
            batches = ()
        alone = only or (optimizers.first if len(optimizers) == 1 else None)
        self._is_open = False
        if draws is not None:
            draws.leave()
        try:
            if tools.current.is_a_trial and method != "backward":
                if method == "minimize":
                    tools.accumulator.backward(call, loss, only, batches)
                raise TrialOver
            if method == "minimize" and alone is not None and alone.needs_a_closure:
                return self._apply_with_a_closure(call, loss, alone, only, batches)
            if method != "apply":
                tools.accumulator.backward(call, loss, only, batches)
            return None if method == "backward" else self._apply(call, only)
        finally:
            self._is_open = self._failure is None
            if draws is not None:
                draws.enter()

    def _stage(self, batches: Iterable[Any]) -> tuple[Any, ...]:
        if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(f"write batches=[batch], as a list of batches; got {describe(batches)}")
        device = self._tools.device
        return tuple([device.receive(device.stage(batch)) for batch in batches])

    def _apply(self, call: str, only: Optimization | None) -> Outcome:
        tools, outcome, has_stepped = self._tools, None, False
        for each in (only,) if only else tools.optimizers.values():
            if each.name not in tools.accumulator.pending:
                continue
            if each.needs_a_closure:
                raise _needs_a_closure(each)
            pending = tools.accumulator.take(each)
            shared = tools.accumulator.copy_shared(each) if tools.accumulator.pending else None
            own = self._fatally(tools.applier.apply, call, each, pending)
            for parameter, gradient in shared or ():
                parameter.grad = gradient
            outcome, has_stepped = outcome or own, has_stepped or not own.skipped
            outcome.skipped |= own.skipped
        if outcome is None:
            name = f", optimizer={only.name!r}" if only else ""
            raise StateError(
                f"{call} has no gradients to apply. Call update.backward(loss{name}) before it, or "
                f"update.minimize(loss{name}) for both"
            )
        self._settle_the_buffers(has_stepped)
        return outcome

    def _apply_with_a_closure(
        self,
        call: str,
        loss: LossFunction,
        optimization: Optimization,
        only: Optimization | None,
        batches: tuple[Any, ...],
    ) -> Outcome:
        accumulator = self._tools.accumulator
        if optimization.name in accumulator.pending:
            raise _needs_a_closure(optimization)

        def evaluate() -> Pending:
            accumulator.backward(call, loss, only, batches)
            return accumulator.take(optimization)

        apply = self._tools.applier.apply_with_a_closure
        outcome = self._fatally(apply, call, optimization, evaluate)
        self._settle_the_buffers(not outcome.skipped)
        return outcome

    def _settle_the_buffers(self, has_stepped: bool) -> None:
        tools = self._tools
        if not has_stepped:
            tools.passes.buffers.restore()
        elif tools.is_custom and not tools.accumulator.pending:
            tools.passes.buffers.save()  # A later skip is to undo only what comes after this step.

    def _fatally(self, apply: Callable[..., Outcome], *args: Any) -> Outcome:
        """What a hook or an optimizer raises ends the update, even if the function catches it."""
        try:
            return apply(*args)
        except BaseException as error:
            self._failure = error
            raise


def run_function(function: Callable[[Update], object], update: Update) -> None:
    """Call an update function, and check that it has finished what it began."""
    tools, draws = update._tools, update._draws
    try:
        update._is_open = True
        if draws is not None:
            draws.enter()
        try:
            returned = function(update)
        finally:
            if draws is not None:
                draws.leave()
            update._is_open = False
            failure, update._failure = update._failure, None
        if failure is not None:
            raise failure
        if tools.is_custom:
            _check_the_end(tools, returned)
    except Exception as error:
        raise blame(error, f"the update function {tools.current.where()}")  # noqa: B904


def _check_the_end(tools: Tools, returned: object) -> None:
    if (
        inspect.iscoroutine(returned)
        or inspect.isgenerator(returned)
        or inspect.isasyncgen(returned)
    ):
        getattr(returned, "close", bool)()
        raise TypeError(
            f"the update function returned a {type(returned).__name__}, and so has done nothing. "
            f"Write it without async or yield, as in `{UPDATE}`"
        )
    for name in tools.accumulator.pending:
        argument = "" if name is None else repr(name)
        raise StateError(
            "the update function returned with gradients that it had not applied. Call "
            f"update.apply({argument}) after update.backward. To accumulate over batches, give "
            "fit accumulate="
        )
    tools.lockstep.meet("the end of the function", None)


def _needs_a_closure(optimization: Optimization) -> StateError:
    name = "" if optimization.name is None else f", optimizer={optimization.name!r}"
    return StateError(
        f"{type(optimization.optimizer).__name__} computes the loss several times in a step. Give "
        f"it one update.minimize(loss{name}) of its own, without backward or apply"
    )
