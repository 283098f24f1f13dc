"""What an update function is given, and the checks of how it uses that."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from ..batch import describe
from ..errors import Aborted, StateError
from ..loss import LossFunction, Means, as_scalars
from ..runtime.randomness import Draws
from .recipe import UPDATE, Name, check_name

if TYPE_CHECKING:
    from .replica import Replica

_Entries = dict[str, tuple[float, float]]


class Outcome:
    """What `update.apply` and `update.minimize` return. In lock-step, every replica gets the same.

    Attributes:
        skipped: Whether the step was left out, by a hook or for not being finite.
    """

    def __init__(self, skipped: bool, read: Callable[[], list[_Entries]]) -> None:
        self.skipped = skipped
        self._read = read

    @property
    def loss(self) -> float:
        """The weighted mean of the losses behind the gradients, or 0 if they had no weight."""
        return self._means.get("loss", 0.0)

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means of the losses' metrics, by name."""
        return {name: value for name, value in self._means.items() if name != "loss"}

    @cached_property
    def _means(self) -> dict[str, float]:
        return Means.of(self._read()).result()

    def __repr__(self) -> str:
        return f"Outcome(loss={self.loss}, metrics={self.metrics}, skipped={self.skipped})"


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

    def __init__(self, replica: "Replica", batches: tuple[Any, ...], draws: Draws) -> None:
        self.model: Any = replica.model
        self.batches, self.has_data = batches, bool(replica.batches)
        self.step, self.epoch, self.replica = replica.updating, replica.epoch, replica.number
        self.optimizers: Mapping[Name, Optimizer] = replica.bare_optimizers
        self.state = replica.update_state
        self._replica, self._draws = replica, draws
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
        if self.has_data and not self._replica.is_a_dry_run:
            self._replica.recorded |= checked

    def _do(self, method: str, loss: Any, name: Name, given: Iterable[Any] | None) -> Any:
        """Check a call, and make it without the generator, which the function holds otherwise."""
        replica = self._replica
        if not self._is_open:
            raise self._failure or StateError(
                f"update.{method} can be called only by the update function itself, while it runs: "
                "not by a loss or a hook, and not after it has returned"
            )
        if replica.supervisor.aborted:  # The function may loop for ever.
            raise Aborted
        only = None if name is None else replica.optimizers[check_name(name, self.optimizers)[0]]
        call = f"update.{method}()" if name is None else f"update.{method}(optimizer={name!r})"
        if method != "apply" and not callable(loss):
            raise TypeError(
                "the loss must be a function (model, batch), which is called for each batch, as in "
                f"update.minimize(lambda model, batch: ...); got {describe(loss)}"
            )
        if isinstance(given, Tensor | Mapping) or not isinstance(given, Iterable | None):
            raise TypeError(f"write batches=[batch], as a list of batches; got {describe(given)}")
        batches = self.batches if given is None else replica.to_the_device(given)
        if not self.has_data or replica.is_skipped:
            batches = ()
        self._is_open, done = False, len(replica.applied)
        self._draws.leave()
        try:
            if method == "backward":
                return replica.backward(call, loss, only, batches)
            if method == "apply":
                replica.apply(call, only)
            else:
                replica.minimize(call, loss, only, batches)
        except BaseException as error:
            # What a hook or an optimizer raises ends the update, even if the function catches it.
            self._failure = error if replica.is_stepping else None
            raise
        finally:
            self._is_open = self._failure is None
            self._draws.enter()
        steps = replica.applied[done:]
        return Outcome(any(each.skipped for each in steps), partial(steps[0].read, replica.device))


def call_the_function(function: Callable[[Update], object], update: Update) -> None:
    """Call a user's update function, and check that it has finished what it began."""
    update._is_open = True
    update._draws.enter()
    try:
        returned = function(update)
    finally:
        update._draws.leave()
        update._is_open = False
        failure, update._failure = update._failure, None
    if failure is not None:
        raise failure
    if any(
        is_a(returned) for is_a in (inspect.iscoroutine, inspect.isgenerator, inspect.isasyncgen)
    ):
        getattr(returned, "close", bool)()
        raise TypeError(
            f"the update function returned a {type(returned).__name__}, and so has done nothing. "
            f"Write it without async or yield, as in `{UPDATE}`"
        )
    for name in update._replica.pending:
        argument = "" if name is None else repr(name)
        raise StateError(
            "the update function returned with gradients that it had not applied. Call "
            f"update.apply({argument}) after update.backward. To accumulate over batches, give "
            "fit accumulate="
        )
