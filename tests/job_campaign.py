"""The fault campaign for a job of two processes, sharded or not.

Both ranks draw the same sequence from its seed, and each makes its own calls on its own `Run`.
"""

import asyncio
import itertools
import random
from contextlib import suppress
from pathlib import Path

import torch
from helpers import Boom, assert_same
from nets import SYNCS, Net, final, job, recipe, rows

from asynctrain import (
    Arrays,
    PostUpdate,
    StateError,
    Validation,
    WorkerError,
    hook,
    list_checkpoints,
    load_checkpoint,
)
from asynctrain.testing import no_leaks
from asynctrain_plugins import Checkpointer

STEPS, PATIENCE = 8, 60
CALLS = ["advance", "advance", "pause", "save", "predict", "edit", "stop", "cancel"]
PARTS = {
    "head": lambda model: torch.optim.Adam(model.head.parameters(), 0.01),
    "body": lambda model: torch.optim.Adam([*model.stem.parameters(), *model.blocks.parameters()]),
}


class Sequence:
    def __init__(self, seed, rank, folder):
        draw = random.Random(seed)
        self.rank, self.folder = rank, Path(folder, str(seed))
        self.sync = draw.choice(["sharded", "sharded", "whole"])
        self.is_custom, self.is_uneven = draw.random() < 0.5, draw.random() < 0.5
        self.accumulate = draw.randint(1, 2)
        self.fault = draw.choice([None, None, None, "loss", "hook", "validation"])
        self.culprit, self.call = draw.randrange(2), draw.randint(1, STEPS)
        self.calls = [draw.choices(CALLS, k=draw.randint(0, 4)) for _ in range(2)]
        self.has_fired = False

    def make(self, *plugins, is_disturbed=False):
        counts = {part: itertools.count(1) for part in ("loss", "hook", "validation")}
        supervised = recipe().loss

        def trip(part):
            is_ours = is_disturbed and (part, self.rank) == (self.fault, self.culprit)
            if is_ours and next(counts[part]) == self.call:
                self.has_fired = True
                raise Boom(part)

        def loss(model, batch):
            trip("loss" if model.training else "validation")
            return supervised(model, batch)

        def update(update):
            for name in list(PARTS)[: 1 + update.step % 2]:
                update.minimize(loss, name)

        custom = {"update": update, "optimizer": PARTS} if self.is_custom else {}
        given = recipe(model=lambda: Net(0.2), loss=loss, clip_norm=1.0, **custom)
        plain = hook(PostUpdate)(lambda event, ctx: trip("hook"))
        own = [rows(1 + n, 10 * self.rank + n) for n in range(5 - 3 * self.rank)]
        return job(given, plain, *plugins, sync=SYNCS[self.sync], threads=1), {
            "train": own if self.is_uneven else Arrays(*rows(19), batch_size=2, shuffle=True),
            "validation": Validation([rows(3)] * 2, every=3) if is_disturbed else None,
            "accumulate": self.accumulate,
            "max_steps": STEPS,
        }

    async def disturb(self):
        """Returns the result or the error, and the weights if the run came to its end in order."""
        kept, opened = {}, asyncio.get_running_loop().create_future()
        saver = Checkpointer(self.folder / "saved", every=2)
        orchestrator, arguments = self.make(saver, final(kept), is_disturbed=True)

        async def own():
            async with orchestrator.open_run(**arguments) as run:
                opened.set_result(run)
                return await run.wait()

        owner = asyncio.create_task(own())
        await asyncio.wait([opened, owner], return_when=asyncio.FIRST_COMPLETED)
        run = opened.result() if opened.done() else await owner
        for call in self.calls[self.rank]:
            with suppress(StateError, Boom, WorkerError):
                await self.ask(run, call)
            if call == "cancel":
                owner.cancel()
                break
        await asyncio.wait([owner])
        owner.cancelled() or owner.exception()
        (outcome,) = await asyncio.gather(run.wait(), return_exceptions=True)
        return outcome, kept

    async def ask(self, run, call):
        if call == "advance":
            await run.wait_for_step(run.step + 2)
        elif call == "pause":
            await run.pause()
            await run.resume()
        elif call == "save":
            await run.save(self.folder / "asked")
        elif call == "predict":
            assert (await run.predictor()(rows(2)[0])).output.shape == (2, 2)
            assert self.sync == "whole"
        elif call == "edit":
            await run.edit(lambda ctx: None)
            raise AssertionError("a job has to refuse an edit")
        elif call == "stop":
            run.stop()

    async def undisturbed(self, **changes):
        kept = {}
        orchestrator, arguments = self.make(final(kept))
        await orchestrator.fit(**arguments | changes)
        return kept

    async def check(self):
        async with no_leaks():  # 1
            outcome, kept = await self.disturb()
        if isinstance(outcome, BaseException):  # 2
            is_the_others = self.fault and self.rank != self.culprit
            if not (type(outcome) is Boom or (is_the_others and type(outcome) is WorkerError)):
                raise outcome
        else:
            is_cut_short = any({"stop", "cancel"} & set(calls) for calls in self.calls)
            assert is_cut_short or (outcome.steps == STEPS and not self.has_fired)
        oracle = await self.undisturbed()
        if getattr(outcome, "steps", 0) == STEPS:
            assert_same(kept, oracle)  # 4 and 8
        for name in ("saved", "asked"):
            if found := await asyncio.to_thread(list_checkpoints, self.folder / name):
                assert_same(await self.undisturbed(resume_from=found[-1]), oracle)  # 5
                model = Net()
                await asyncio.to_thread(load_checkpoint, found[-1], model)
                assert all(each.isfinite().all() for each in model.parameters())


async def run_sequences(parent, seeds, folder):
    for seed in seeds:
        sequence = Sequence(seed, parent.rank, folder)
        try:
            async with asyncio.timeout(PATIENCE):
                await sequence.check()
        except BaseException as error:
            error.add_note(f"the sequence {seed}: {vars(sequence)}")
            raise
        parent.logs.clear()
    return len(seeds)


def run_job_campaign(children, seeds, folder):
    ranks = children.start_job(run_sequences, seeds, folder)
    return min(rank.recv(PATIENCE + 10 * len(seeds)) for rank in ranks)
