"""The ways of using a model while it trains, which a `Run`, a `Trainer` and a follower share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from ..errors import check_count
from ..models.copying import Snapshot
from .forward import Prediction, predict
from .joining import Joiner
from .policy import Policy, check_call, expire
from .predictor import Predictor
from .server import Serving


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
