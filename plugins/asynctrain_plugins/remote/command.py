"""The `asynctrain serve` command, which runs a parameter server."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog
import torch

from asynctrain import CheckpointError

from ..parameter_server.server import MAX_BYTES, ParameterServer
from .handshake import TOKEN_VARIABLE


def main(arguments: Sequence[str]) -> int:
    """Run the command with the given arguments, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="asynctrain serve",
        description="Run a parameter server until SIGINT or SIGTERM. Its first line of output has "
        "the address. With a token, traffic is encrypted.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a token (127.0.0.1)")
    add("--port", type=int, default=0, help="by default, any that is free")
    add("--token", help=f"better set {TOKEN_VARIABLE}, since other users can see arguments")
    add("--staleness", type=_staleness, default=0, metavar="K", help='syncs, or "none" (0)')
    add("--min-workers", type=int, default=1, metavar="N", help="for a round to close (1)")
    add("--deadline", type=float, metavar="SECONDS", help="for which it then waits for the others")
    add("--outer", choices=["sgd", "nesterov", "adam"], help="an outer optimizer")
    add("--outer-lr", type=float, metavar="LR", help="0.7, or for adam 0.001")
    add("--outer-momentum", type=float, metavar="M", help="0.9, or for sgd 0")
    add("--checkpoint", metavar="FOLDER", help="where to save, and to resume from")
    add("--save-every", type=float, default=60, metavar="SECONDS", help="and at the end (60)")
    add("--timeout", type=float, default=30, metavar="SECONDS", help="for a silent worker (30)")
    add("--max-bytes", type=int, default=MAX_BYTES, metavar="N", help="of a message (4 GiB)")
    options = vars(parser.parse_args(arguments))
    outer = [options.pop(name) for name in ("outer", "outer_lr", "outer_momentum")]
    renderer = structlog.dev.ConsoleRenderer(colors=False)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            renderer,
        ],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    try:
        rounds = {name: options.pop(name) for name in ("staleness", "min_workers", "deadline")}
        server = ParameterServer(**rounds, optimizer=_outer_optimizer(*outer))
        asyncio.run(_serve(server, options))
    except (ValueError, OSError, CheckpointError) as error:
        print(f"asynctrain serve: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(server: ParameterServer, options: dict[str, Any]) -> None:
    asked, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            loop.add_signal_handler(number, asked.set)
        except NotImplementedError:  # On Windows.
            signal.signal(number, lambda *received: loop.call_soon_threadsafe(asked.set))
    async with server.serve(**options) as address:
        print(f"serving at {address}", flush=True)
        await asked.wait()


def _staleness(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'give a whole number, or "none" for no bound: {text!r}')
    return int(text) if text.isdecimal() else None


def _outer_optimizer(name: str | None, lr: float | None, momentum: float | None) -> Any:
    """Turn the `--outer` flags into a function that builds the optimizer, or None."""
    if name is None:
        if lr is not None or momentum is not None:
            raise ValueError("--outer-lr and --outer-momentum need --outer, such as --outer sgd")
        return None
    momentum = (0.0 if name == "sgd" else 0.9) if momentum is None else momentum
    make: Any = partial(torch.optim.SGD, lr=0.7, momentum=momentum, nesterov=name == "nesterov")
    if name == "adam":
        make = partial(torch.optim.Adam, betas=(momentum, 0.999))
    make = make if lr is None else partial(make, lr=lr)
    make([torch.zeros(1)])  # Reject a bad setting now, and not when the first worker joins.
    return make
