"""Two runs on one folder, each in a process that may stall or be killed at any storage request.

Each sample lowers a weight of its own, so a checkpoint shows which samples it holds. Whatever a
run reports as saved, it writes down at once. A resume has to hold all of that.
"""

import asyncio
import json
import os
import random
import re
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import stores
import torch
from helpers import counted, tally_recipe

from asynctrain import (
    CheckpointError,
    CheckpointSaved,
    Inbox,
    Orchestrator,
    PostUpdate,
    StateError,
    TrainerStarted,
    hook,
    list_checkpoints,
    observer,
    storage,
)
from asynctrain_plugins import Checkpointer

MOVES = 16
RIGHT_REFUSALS = "another run has taken over|another run is writing|of an earlier run"


class Trap:
    """Stalls a thread, or kills the process, just before or after the so-manyth request."""

    def __init__(self, tell):
        self.countdown, self.kills, self.released, self._tell = 0, False, threading.Event(), tell
        for owner, name in [(storage._Request, "send"), (os, "rename"), (shutil, "rmtree")]:
            setattr(owner, name, self._around(getattr(owner, name)))
        os.fsync = self._around(lambda descriptor: None)  # No machine loses power here.

    def _around(self, function):
        def trapped(*args, **options):
            self._count()
            result = function(*args, **options)
            self._count()
            return result

        return trapped

    def _count(self):
        self.countdown -= 1
        if self.countdown == 0 and self.kills:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.countdown == 0:
            self._tell("stalled")
            self.released.wait()


class Service:
    """One process's run. It answers each command with "done" or "refused"."""

    def __init__(self, folder, reports):
        self.folder, self.reports, self.block = folder, reports, None

    def report(self, **news):
        with open(self.reports, "a") as file:
            print(json.dumps(news), file=file)

    async def start(self, resume_from, keep, every):
        @hook(TrainerStarted, PostUpdate)
        def note(event, ctx):
            held[event.step] = counted(ctx.model)

        @observer(CheckpointSaved, lossless=True)
        def hear(event, ctx):
            self.report(rows=held[event.step])

        await self.stop()
        held, self.inbox = {}, Inbox(batch_size=1)
        plugins = [note, hear, Checkpointer(self.folder, keep=keep, every=every)]
        orchestrator = Orchestrator(tally_recipe(), plugins=plugins, grace=60)
        block = orchestrator.open_run(self.inbox, resume_from=resume_from)
        self.run, self.block = await block.__aenter__(), block

    async def learn(self, row, how):
        if self.block is not None:
            ticket = await self.inbox.put(row)
            await getattr(ticket, how)()
            self.report(rows=[row] * (how == "saved"))

    async def save(self):
        if self.block is not None:
            self.report(rows=[], by_hand=(await self.run.save(self.folder)).name)

    async def stop(self):
        block, self.block = self.block, None
        if block is not None:
            await block.__aexit__(None, None, None)

    async def obey(self, name, *args):
        try:
            await getattr(self, name)(*args)
        except (CheckpointError, StateError) as error:
            cause = self.run._supervisor.failure if isinstance(error, StateError) else error
            assert re.search(RIGHT_REFUSALS, str(cause)), repr(cause)
            return "refused"
        return "done"

    async def check(self, named=None):
        """What a resume holds, and the folder's checkpoints."""
        (empty := Inbox()).close()
        result = await Orchestrator(tally_recipe()).fit(empty, resume_from=named or self.folder)
        assert set(result.model.weight[0].tolist()) <= {0, -1}
        return counted(result.model), await asyncio.to_thread(list_checkpoints, self.folder)


async def serve(parent):
    def tell(message):
        with sending:
            parent.send(message)

    async def obey(*command):
        try:
            tell(await service.obey(*command))
        except Exception as error:
            tell(error)

    torch.set_num_threads(1)
    sending, trap, tasks = threading.Lock(), Trap(tell), set()
    while True:
        match await asyncio.to_thread(parent.recv):
            case ("begin", folder, reports):
                service = Service(folder, reports)
            case ("trap", countdown, kills):
                if trap.released.is_set():  # If not, a save may have just begun to wait for it.
                    trap.released = threading.Event()
                trap.countdown, trap.kills = countdown, kills
            case ("release",):
                trap.countdown = 0
                trap.released.set()
            case ("check", *named):
                tell(await service.check(*named))
            case command:
                tasks.add(task := asyncio.create_task(obey(*command)))
                task.add_done_callback(tasks.discard)


class Process:
    """The campaign's side of one of the two. It is replaced when it has died."""

    def __init__(self, children, counts):
        self._children, self._counts, self._child = children, counts, None
        self.is_stalled = self._owes_an_answer = False

    def begin(self, *where):
        self._where = where
        if self._child is not None:
            self._child.send(("begin", *where))

    def tell(self, *command):
        if self._child is None:
            self._child = self._children.start(serve)
            self._child.send(("begin", *self._where))
        try:
            self._child.send(command)
        except OSError:
            self.kill()

    def ask(self, *command):
        """Returns once it has answered, stalled or died."""
        self.tell(*command)
        self._owes_an_answer = self._child is not None
        return self._listen()

    def release(self):
        self.is_stalled = False
        self.tell("release")
        while self._listen() == "stalled":  # It was on its way already.
            pass
        self.is_stalled = False

    def kill(self):
        if self._child is not None:
            self._counts["killed"] += 1
            self._child.process.kill()
            self._child.process.join()
        self._child, self.is_stalled, self._owes_an_answer = None, False, False

    def _listen(self):
        try:
            answer = self._child.recv() if self._owes_an_answer else None
        except (EOFError, ConnectionResetError):
            return self.kill()
        if isinstance(answer, Exception):
            raise answer
        self.is_stalled = self._owes_an_answer = answer == "stalled"
        self._counts[answer if isinstance(answer, str) else "checked"] += 1
        return answer


def one_sequence(chance, two, referee, folder, reports):
    def start(process, resume_from):
        return process.ask("start", resume_from, chance.choice([1, 2]), chance.choice([None, 1, 3]))

    def read_reports():
        lines = reports.read_text().split("\n")[:-1]
        news = [json.loads(line) for line in lines]
        return {row for each in news for row in each["rows"]}, [e.get("by_hand") for e in news]

    def check():
        rows, by_hand = read_reports()
        held, found = referee.ask("check")
        assert rows <= set(held), f"{rows - set(held)} were reported as saved, and are lost"
        assert set(filter(None, by_hand)) <= {each.path.name for each in found}
        return found

    def settle():
        for process in two:
            process.release()
            while process.ask("stop") == "stalled":  # That is old news, of a save by the clock.
                process.release()

    reports.write_text("")
    for process in (*two, referee):
        process.begin(folder, reports)
    start(two[0], folder)
    for row in range(MOVES):
        process = chance.choice(two)
        if process.is_stalled:
            chance.choices([process.release, process.kill, check], [2, 1, 3])[0]()
            continue
        if chance.random() < 0.4:
            requests = 40 if "://" in folder else 14
            process.tell("trap", chance.randint(1, requests), chance.random() < 0.15)
        match chance.choices(["start", "forget", "learn", "save", "stop"], [5, 1, 9, 2, 1])[0]:
            case "start" | "forget" as move:
                if start(process, folder if move == "start" else None) == "done":
                    process.ask("learn", MOVES + row, "saved")
            case "learn":
                process.ask("learn", row, chance.choice(["saved", "saved", "trained"]))
            case move:
                process.ask(move)
    settle()
    found = check()
    if found and chance.random() < 0.3:  # The user goes back on purpose.
        named = os.fspath(chance.choice(found))
        reports.write_text(json.dumps({"rows": (rows := referee.ask("check", named)[0])}) + "\n")
        assert start(two[0], named) == two[0].ask("stop") == "done"
        assert referee.ask("check")[0] == rows
    assert start(two[1], folder) == two[1].ask("learn", 2 * MOVES, "saved") == "done"
    settle()
    kept = [each for each in check() if each.by_checkpointer and not each.is_set_aside]
    assert 1 <= len(kept) <= 2, kept


def run_folder_campaign(children, seeds, root, s3_port):
    """Odd seeds are on S3, and even ones on a disk. Returns how often each thing has happened."""
    children.environment |= stores.environment(s3_port)
    counts = Counter()
    *two, referee = (Process(children, counts) for _ in range(3))
    for seed in seeds:
        on_s3 = seed % 2 and f"s3://{stores.make_bucket(s3_port)}/run"
        folder = on_s3 or str(Path(root, f"run-{seed}"))
        try:
            one_sequence(random.Random(seed), two, referee, folder, Path(root, f"reports-{seed}"))
        except BaseException as error:
            error.add_note(f"in the sequence with the seed {seed}")
            raise
        counts["sequences"] += 1
    return counts
