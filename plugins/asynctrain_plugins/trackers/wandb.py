"""Logging to Weights & Biases."""

import os
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from asynctrain import Context

from ..checks import check_local
from .base import Point, SendingTracker, Session


class _Service:
    """W&B's own process, which stays until it is told to end. The last tracker does that."""

    def __init__(self) -> None:
        self._mutex, self._users, self._is_ours = threading.Lock(), dict[object, Any](), False

    def join(self, user: object, package: Any) -> None:
        with self._mutex:
            if not self._users:
                self._is_ours = "WANDB_SERVICE" not in os.environ
            self._users[user] = package

    def leave(self, user: object) -> None:
        with self._mutex:
            package = self._users.pop(user, None)
            is_started = self._is_ours and "WANDB_SERVICE" in os.environ
            if (
                package
                and is_started
                and not (self._users or package.setup().most_recent_active_run)
            ):
                with suppress(SystemExit):  # That is how it reports a process that has crashed.
                    package.teardown()


_service = _Service()


class WandB(SendingTracker):
    """Logs scalars and settings to a run of its own in W&B. It needs the `wandb` extra.

    A resume goes on with the same W&B run. The scalars' axis is the metric "step", since W&B would
    drop a background validation's score for being late. Training never waits for W&B.

    Args:
        project: The project's name.
        settings: Further entries of your own for the run's config.
        every: Log only every Nth update. Epochs and validations are always logged.
        timeout: How many seconds a run that has ended waits for the rest to be sent.
        **options: Further arguments of `wandb.init`, such as `name`, `dir` or `mode="offline"`.

    Raises:
        ValueError: `every` or `timeout` is out of range.
        TypeError: JSON cannot hold `settings`.
    """

    _package = _extra = "wandb"

    def __init__(
        self,
        project: str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        every: int = 1,
        timeout: float = 30.0,
        **options: Any,
    ) -> None:
        super().__init__(every, settings, timeout)
        if options.get("dir") is not None:
            options["dir"] = check_local("dir", options["dir"])
        self.project, self._options = project, options
        self.run_id: str | None = None
        """W&B's id for the run, once it has been started."""

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            async with super().lifespan(ctx):
                yield
        finally:
            await ctx.run_sync(_service.leave, self)

    def _prepare(self, package: Any) -> None:
        _service.join(self, package)

    def _connect(self, package: Any, key: str) -> Session:
        # By default W&B takes over the process's standard output, and its one global run.
        quiet = package.Settings(console="off", silent=True)
        own = {"id": key, "resume": "allow", "reinit": "create_new", "settings": quiet}
        run = package.init(project=self.project, **own | self._options)
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        self.run_id = run.id
        return _Session(run)


class _Session:
    def __init__(self, run: Any) -> None:
        self._run = run

    def configure(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def log(self, points: list[Point]) -> None:
        while points:  # So that a second try repeats none.
            self._run.log({"step": points[0].step} | points[0].scalars)
            del points[0]

    def finish(self, reason: str) -> None:
        self._run.finish(exit_code=int(reason == "failed"))
