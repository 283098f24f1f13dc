"""Serving the checkpoints that another process saves."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import anyio
from torch import nn

from .checkpoints.files import newest_name
from .checkpoints.manifest import Checkpoint, is_checkpoint, order_of, read_manifest
from .checkpoints.weights import load_checkpoint
from .errors import CheckpointError, StateError, StoreError, check_count, check_positive
from .models.copying import independent_copy
from .runtime.devices import DeviceName, check_devices, open_device
from .runtime.executor import run_once
from .runtime.randomness import RandomStream
from .runtime.supervisor import GRACE, Supervisor
from .serving.served import Handle, Opening
from .serving.server import Live, Reader, Server, Serving
from .storage import Location, PathName, entries, give_up_when, locate
from .training.recipe import Recipe, Setup, make_model

T = TypeVar("T")


def follow(
    folder: PathName,
    *,
    model: Callable[[], nn.Module] | nn.Module,
    best: bool = False,
    every: float = 1.0,
    device: DeviceName = "auto",
) -> Opening["Follower"]:
    """Serve the newest checkpoint of a folder, and each later one. It never writes to the folder.

    A checkpoint that is damaged, unreachable or another model's leaves the last one in service,
    with a warning. Until there is a first one, calls wait.

    Args:
        folder: A path, or an fsspec URL. It need not exist yet.
        model: A function that builds the model, as a recipe's does, or a module to be copied.
        best: Whether to serve what a `Checkpointer(best=...)` has kept, in place of the newest.
        every: How many seconds lie between two looks at the folder.
        device: Where the model is to be.

    Returns:
        A context manager that gives the `Follower`. It can also be awaited, as `open_run` can.
    """
    build = partial(independent_copy, model) if isinstance(model, nn.Module) else model
    recipe = Recipe(model=build, optimizer=_never_called, loss=_never_called)
    setup = Setup(recipe, check_devices(device, 1))
    options = (locate(folder), "best" if best else "step", check_positive("every", every))

    async def start() -> Follower:
        weights = _Folder(setup, *options)
        await weights.supervisor.start_and_wait(weights.watch, lambda: weights.has_looked)
        return Follower(weights)

    return Opening(start)


def _never_called(*args: object) -> Any:
    raise NotImplementedError


class Follower(Handle):
    """Made by `follow`. Each answer is of one whole checkpoint, whatever `max_lag` allows."""

    def __init__(self, weights: "_Folder") -> None:
        self._weights, self._supervisor = weights, weights.supervisor

    def __repr__(self) -> str:
        return f"<Follower of {self._weights.folder} at step {self.step}>"

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that is in service, or None before the first."""
        return self._weights.checkpoint

    @property
    def step(self) -> int:
        """That of the version in service, or 0 before the first."""
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def revision(self) -> int:
        """How many edits and restores the version in service has had."""
        return self.checkpoint.revision if self.checkpoint else 0

    async def wait_for_step(self, step: int) -> None:
        """Wait until a version of that step or a later one is in service.

        Raises:
            StateError: If the follower is closed first.
        """
        check_count("step", step, least=0)
        if not await self._supervisor.until(lambda: self.checkpoint and self.step >= step):
            raise StateError(f"the follower was closed at step {self.step}, before step {step}")

    def _server(self) -> Serving:
        return self._weights.server

    def _refuse_in_a_hook(self, call: str) -> None:
        """No training waits for a follower."""


class _Folder:
    """A server's source of weights. A version is loaded beside the one in service."""

    def __init__(self, setup: Setup, folder: Location, kind: str, every: float) -> None:
        self.supervisor, self.folder = Supervisor(GRACE), folder
        self.server = Server(setup, self.supervisor, self)
        self.checkpoint: Checkpoint | None = None
        self.has_looked = False
        self._setup, self._kind, self._every = setup, kind, every
        self._model: nn.Module | None = None
        self._unused: nn.Module | None = None
        self._changing = asyncio.Lock()
        self._refused: dict[str, object] = {}
        """What was in each checkpoint that could not be loaded. If that changes, it is tried."""
        self._outage: str | None = None

    def oldest(self, lag: int) -> int:
        return 0  # Its snapshots are outdated when it changes over.

    async def read(self, reader: Reader[T]) -> T:
        if not await self.supervisor.until(lambda: self.checkpoint):
            raise StateError(f"the follower was closed before {self.folder} had a checkpoint")
        async with self._changing:
            found = self.checkpoint
            assert self._model is not None and found is not None
            return await run_once(reader, Live(self._model, found.step, found.revision))

    async def watch(self) -> None:
        supervisor = self.supervisor
        give_up_when(lambda: supervisor.stopping)
        thread = supervisor.executor("follow")
        self._unused = await thread.run(self._build)  # A fault in that is no checkpoint's.
        while not supervisor.stopping:
            if found := await thread.run(self._look):
                async with self._changing:
                    self.checkpoint, self._model = found
                    self.server.outdate()
            self.has_looked = True
            supervisor.changed.ring()
            with anyio.move_on_after(self._every):
                await supervisor.changed.until(lambda: supervisor.stopping)

    def _build(self) -> nn.Module:
        with RandomStream(
            0, self.supervisor.name, "follow"
        ).routed():  # The host's draws are spared.
            return make_model(self._setup.recipe)

    def _look(self) -> tuple[Checkpoint, nn.Module] | None:
        passed_over, before, self._outage = set[str](), self._outage, None
        if not self.has_looked and self._is_one_checkpoint():
            raise ValueError(f"{self.folder} is one checkpoint; follow the folder that holds it")
        try:
            while name := newest_name(self.folder, passed_over, self._kind):
                passed_over.add(name)
                inside = entries(self.folder / name)
                try:
                    if self._refused.get(name) != inside:
                        return self._load_if_new(read_manifest(self.folder / name, inside))
                except StoreError:
                    raise
                except CheckpointError as error:
                    if entries(self.folder / name) == inside != {}:  # If not, it is being pruned.
                        self._refused[name] = inside
                        self._warn(error)
        except Exception as error:
            if repr(error) != before:
                self._warn(error)
            self._outage = repr(error)
        finally:
            self._refused = {k: v for k, v in self._refused.items() if k in passed_over}
        return None

    def _is_one_checkpoint(self) -> bool:
        try:
            return is_checkpoint(self.folder)
        except (OSError, StoreError):
            return False

    def _load_if_new(self, found: Checkpoint) -> tuple[Checkpoint, nn.Module] | None:
        """A lower step is served only if another run has saved it, and none that came before."""
        now = self.checkpoint
        is_related = now is not None and (found.run == now.run or found.run in now.lineage)
        if now and is_related and order_of(found.path.name) <= order_of(now.path.name):
            return None
        model, self._unused = self._unused, None
        load_checkpoint(found, model := self._build() if model is None else model)
        device = open_device(self._setup.devices[0], 0)
        device.close()
        # Snapshots share the large tensors that are frozen.
        return found, model.to(device.where).requires_grad_(False)

    def _warn(self, error: Exception) -> None:
        if not self.supervisor.stopping:
            now = self.checkpoint
            outcome = (
                f"step {now.step} stays in service" if now else "there is nothing to serve yet"
            )
            self.supervisor.log().warning(f"{outcome}, since {error}")
