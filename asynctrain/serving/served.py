"""What a `Run`, a `Trainer` and a follower share: using the model, and being opened and closed."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from ..errors import StateError, check_count
from ..models.copying import Snapshot
from ..runtime.supervisor import Supervisor
from .forward import Prediction, predict
from .joining import Joiner
from .predictor import Predictor
from .server import Policy, Serving, check_call, expire


class Served:
    """After a failure, these serve the last whole snapshot. If there is none, they raise it."""

    def _server(self) -> Serving:
        raise NotImplementedError

    def _refuse_in_a_hook(self, call: str) -> None:
        raise NotImplementedError

    def _serving(self, call: str) -> Serving:
        self._refuse_in_a_hook(call)
        return self._server()

    async def snapshot(self, *, max_lag: int = 0) -> Snapshot:
        """A copy of the model that is at most `max_lag` updates older than this call.

        Args:
            max_lag: A snapshot that is no older than this is reused, which costs nothing.

        Raises:
            TypeError: If the model cannot be copied. The message says why.
        """
        return await self._serving("snapshot").snapshot(check_count("max_lag", max_lag, least=0))

    async def predict(self, inputs: Any, *, max_lag: int = 0) -> Prediction:
        """Call such a snapshot, off the loop. A tuple goes by position, a mapping by keyword.

        Args:
            inputs: What the model is called with. Its tensors are moved to the model's device.
            max_lag: How many updates older than this call the weights may be.

        Returns:
            The model's output, and the step whose weights it had.

        Raises:
            Exception: Whatever the model raised. Training goes on.
        """
        lag = check_count("max_lag", max_lag, least=0)
        return await self._serving("predict").call(predict, (inputs,), lag)

    async def call(
        self, function: Callable[..., Any], /, *args: Any, max_lag: int = 0
    ) -> Prediction:
        """Run `function(model, *args)` on such a snapshot: off the loop, and without gradients.

        Calls run one at a time, and draw from a random stream of their own. A slow one holds up
        neither training nor a predictor.

        Args:
            function: A plain function, such as `lambda model: model.generate(**prompt)`. What it
                changes in the model, no other caller sees.
            *args: Further arguments for it, which are passed as they are.
            max_lag: How many updates older than this call the weights may be.

        Returns:
            What the function returned as `output`, and the step whose weights it had.

        Raises:
            Exception: Whatever the function raised. Training goes on.
        """
        lag = check_count("max_lag", max_lag, least=0)
        check_call(function, args)
        return await self._serving("call").call(function, args, lag)

    @asynccontextmanager
    async def policy(self, *, max_lag: int = 0) -> AsyncIterator[Policy]:
        """Hold one version of the weights for an `async with` block, as a play does.

        Args:
            max_lag: How many updates older than this call the weights may be.

        Raises:
            TypeError: If the model cannot be copied. The message says why.
        """
        lag = check_count("max_lag", max_lag, least=0)
        policy = Policy(await self._serving("policy").version(lag))
        try:
            yield policy
        finally:
            expire(policy)

    def predictor(
        self,
        *,
        max_batch: int = 64,
        max_wait: float | None = None,
        max_lag: int = 10,
        max_queue: int = 1024,
        collate: Callable[[list[Any]], Any] | None = None,
        split: Callable[..., Any] | None = None,
    ) -> Predictor:
        """Make a `Predictor`, whose waiting calls share one forward pass.

        It joins inputs along their first dimension. If the model does not treat each row on its
        own, each call gets a pass of its own.

        Args:
            max_batch: The most rows that are joined. A larger input gets a pass of its own.
            max_wait: How many seconds a call may wait for others to join it. By default, calls
                wait up to 0.04 s, and only while a steady stream of them would slow training.
            max_lag: How many updates older than a call the weights may be.
            max_queue: How many calls may be waiting. One more raises `Overloaded`.
            collate: A function from a list of inputs to one batch, such as one that pads them.
                Without it, inputs are joined only if all but their first dimension agrees.
            split: A function `(output, inputs)` that returns a list of each caller's output.
                Without it, every tensor of the output is divided by rows.
        """
        server, check = self._server(), partial(self._refuse_in_a_hook, "predictor")
        limits = (max_batch, max_wait, max_lag, max_queue)
        return Predictor(server, check, *limits, Joiner(collate, split), server.reserve)


class Handle(Served):
    """What the owner of a supervisor's work is given."""

    _supervisor: Supervisor

    async def aclose(self) -> None:
        """Stop it, and wait until it has, as leaving its block does. This may be repeated.

        Raises:
            Exception: Its failure, unless that has been raised to its owner already.
        """
        self._refuse_in_a_hook("aclose")
        await self._supervisor.leave(None, stop="it was closed")


H = TypeVar("H", bound=Handle)


class Opening(Generic[H]):
    def __init__(self, start: Callable[[], Coroutine[Any, Any, H]]) -> None:
        self._unused = [start]

    def __await__(self) -> Generator[Any, None, H]:
        handle = yield from self.__aenter__().__await__()
        handle._supervisor.is_in_a_block = False
        return handle

    async def __aenter__(self) -> H:
        if not self._unused:
            raise StateError("this has been opened already; call open_run or follow again")
        handle = await self._unused.pop()()
        self._supervisor = handle._supervisor
        return handle

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await vars(self).pop("_supervisor").leave(error, stop="the block was left")
