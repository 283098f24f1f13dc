"""Entering and exiting a plugin's lifespan."""

from typing import cast

import anyio

from ..errors import Aborted, blame
from ..runtime.supervisor import Supervisor
from ..signals import Latch
from .context import Context
from .plugin import Plugin
from .scope import PluginContext


async def enter_lifespan(supervisor: Supervisor, plugin: Plugin, ctx: PluginContext) -> None:
    """Enter it now, and have it exited on every ending.

    It lives in a task of its own: it may then hold a task group, whose crash fails the run, and
    the cancellation that tears the run down does not reach into its clean-up.
    """
    entered, closing = Latch(), Latch()
    scope = anyio.CancelScope()

    async def live() -> None:
        try:
            with scope:
                async with plugin.lifespan(cast(Context, ctx)):
                    entered.count_down()
                    await closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            supervisor.fail(blame(error, f"the lifespan of {plugin.name}"))
        finally:
            entered.fail(Aborted())

    async def close() -> None:
        closing.count_down()
        try:
            with supervisor.guard():
                if entered.is_open:
                    await exited.wait()
        finally:
            scope.cancel()
            await exited.wait()

    exited = supervisor.start_service(live)
    supervisor.defer(close)
    with supervisor.guard():
        await entered.wait()
