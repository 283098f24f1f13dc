"""Learn digits from a Redis stream, and acknowledge each message once it is in a checkpoint.

Kill it whenever you like: what it had not acknowledged is delivered again at the next start. A bad
message is moved to the stream "digits:rejected", with the reason.

    apt-get install redis-server                       # or: brew install redis
    redis-server --bind 127.0.0.1 --appendonly yes &   # unless the package has started it
    python examples/stream.py send                     # scikit-learn's digits, and some bad ones
    python examples/stream.py learn
"""

import argparse
import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asynctrain import Inbox, Orchestrator, Recipe, Run, StateError, Ticket, supervised
from asynctrain_plugins import Checkpointer, StopOnSignal

try:
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.exceptions import RedisError, ResponseError
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None

STREAM, REJECTED, GROUP, CONSUMER = "digits", "digits:rejected", "trainers", "trainer"

Message = tuple[bytes, dict[bytes, bytes]]

RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
    loss=supervised(F.cross_entropy),
)


def decode(messages: list[dict[bytes, bytes]]) -> tuple[Tensor, Tensor]:
    """It needs no checks. If this or the loss raises, the inbox finds the message to blame."""
    pixels = torch.tensor([json.loads(fields[b"pixels"]) for fields in messages])
    labels = torch.tensor([int(fields[b"label"]) for fields in messages])
    return pixels / 16, F.one_hot(labels, 10).float()


async def deliveries(redis: Redis) -> AsyncIterator[list[Message]]:
    """First what an earlier start left unacknowledged, then what is new. Empty while idle."""
    try:
        await redis.xgroup_create(STREAM, GROUP, "0", mkstream=True)
    except ResponseError as error:
        if "BUSYGROUP" not in str(error):  # That only says that the group is there already.
            raise

    async def read(after: bytes) -> list[Message]:
        reply = await redis.xreadgroup(GROUP, CONSUMER, {STREAM: after}, count=256, block=200)
        return reply[0][1] if reply else []

    after = b"0"
    while messages := await read(after):
        yield messages
        after = messages[-1][0]
    while True:
        yield await read(b">")


async def acknowledge(
    redis: Redis, run: Run, messages: list[Message], tickets: list[Ticket], counts: Counter[str]
) -> None:
    outcomes = await asyncio.gather(*(each.saved() for each in tickets), return_exceptions=True)
    async with redis.pipeline() as transaction:
        for (identifier, fields), outcome in zip(messages, outcomes, strict=True):
            if isinstance(outcome, Path):
                counts["saved"] += 1
            elif isinstance(outcome, StateError) or run.state == "failed":
                continue  # The message is not to blame, so it stays for the next start.
            else:
                counts["rejected"] += 1
                transaction.xadd(REJECTED, {**fields, "id": identifier, "why": repr(outcome)})
            transaction.xack(STREAM, GROUP, identifier)
        await transaction.execute()


async def learn(redis: Redis, folder: Path, until_empty: bool, recipe: Recipe = RECIPE) -> None:
    inbox, counts = Inbox(collate=decode), Counter[str]()
    plugins = [Checkpointer(folder, every=timedelta(seconds=2)), StopOnSignal()]
    async with Orchestrator(recipe, plugins=plugins).open_run(inbox, resume_from=folder) as run:
        print(f"learning from step {run.step} on; Ctrl-C stops it", flush=True)
        async with asyncio.TaskGroup() as tasks:
            async for messages in deliveries(redis):
                if run.state != "running" or (until_empty and not messages):
                    break
                with suppress(StateError):  # The run has just ended.
                    tickets = [await inbox.put(fields) for _, fields in messages]
                    tasks.create_task(acknowledge(redis, run, messages, tickets, counts))
            inbox.close()
        steps = (await run.wait()).steps
    print(f"at step {steps}: {counts['saved']} messages saved, {counts['rejected']} rejected")


async def send(redis: Redis) -> None:
    from sklearn.datasets import load_digits

    images, labels = (array.tolist() for array in load_digits(return_X_y=True))
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True), 1):
        fields = {"pixels": json.dumps(pixels), "label": label if number % 100 else 77}
        await redis.xadd(STREAM, fields)
    print(f"sent {len(labels)} digits, of which {len(labels) // 100} have a bad label")


async def main(action: str, url: str, folder: Path, until_empty: bool) -> None:
    # After a checkpoint, each batch that has waited for it wants a connection.
    async with Redis.from_pool(BlockingConnectionPool.from_url(url, timeout=None)) as redis:
        await redis.ping()
        await (send(redis) if action == "send" else learn(redis, folder, until_empty))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["send", "learn"])
    parser.add_argument("--url", default="redis://127.0.0.1:6379")
    parser.add_argument("--folder", type=Path, default=Path("stream-checkpoints"))
    parser.add_argument("--until-empty", action="store_true", help="finish when the stream is")
    try:
        asyncio.run(main(**vars(parser.parse_args())))
    except* RedisError as errors:
        raise SystemExit(f"{errors.exceptions[0]} --help says how to start Redis.") from None
