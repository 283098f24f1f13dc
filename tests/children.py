"""Real processes that start at once, since they are forked from one that has imported torch."""

import asyncio
import gc
import importlib
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import structlog
import torch
from blockbuster import blockbuster_ctx
from torch.distributed import TCPStore

from asynctrain.runtime.children.process import ChildProcess
from asynctrain.testing import no_leaks

_CONTEXT = multiprocessing.get_context("forkserver")
_SECONDS = 60


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_it_listens(server, port):
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)


def host_a_store():
    listener = socket.create_server(("127.0.0.1", 0))
    where = listener.getsockname()
    return TCPStore(*where, None, True, wait_for_workers=False, master_listen_fd=listener.detach())


class Child:
    """Runs `await function(parent, *args)`. `parent` has `send`, `recv`, `rank` and `logs`."""

    def __init__(self, function, args, environment):
        self._line, theirs = _CONTEXT.Pipe()
        job = cloudpickle.dumps((function, args))
        self.process = _CONTEXT.Process(target=_live, args=(theirs, job, environment))
        self.process.start()
        theirs.close()
        self.send = self._line.send

    def recv(self, seconds=_SECONDS):
        """What it sent next, or at last what it returned. Its error is raised."""
        assert self._line.poll(seconds), "the child is silent"
        value = cloudpickle.loads(self._line.recv_bytes())
        if isinstance(value, _Failed):
            raise value.args[0]
        return value

    async def says(self):
        return await asyncio.to_thread(self.recv)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def close(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self._line.close()


class Children(ExitStack):
    def __init__(self):
        super().__init__()
        self.environment = {}

    @staticmethod
    def warm_up():
        heavy = ["asynctrain_plugins", "asynctrain.testing", "torch._dynamo", "pytest"]
        heavy += ["torch.distributed.fsdp", "torch.distributed.tensor", "torchmetrics"]
        heavy += ["asynctrain.isolation.child", "blockbuster", "structlog.testing"]
        _CONTEXT.set_forkserver_preload(heavy)
        host_a_store()  # The first opens a pipe that libuv keeps for good.
        (first := _CONTEXT.Process()).start()
        first.join()
        first.close()

    def start(self, function, *args, **environment):
        child = Child(function, args, self.environment | environment)
        self.callback(child.close)
        return child

    def start_job(self, function, *args, size=2):
        """This process keeps the job's store, as torchrun would."""
        self.callback((stores := [host_a_store()]).clear)
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": stores[0].port, "WORLD_SIZE": size}
        job["TORCHELASTIC_USE_AGENT_STORE"] = True
        return [self.start(function, *args, **job, RANK=rank) for rank in range(size)]

    def job(self, function, *args, size=2):
        """What each rank returns."""
        return [child.recv() for child in self.start_job(function, *args, size=size)]


def forked_script(script, *arguments, cwd=None, strict=False, seconds=110):
    """What `helpers.python` does, without the seconds that a new process takes to import torch."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        command = [str(each) for each in (script, *arguments)]
        job = (command, cwd or os.getcwd(), strict, outputs, dict(os.environ))
        (child := _CONTEXT.Process(target=_run_a_script, args=job)).start()
        child.join(seconds)
        child.kill()
        return subprocess.CompletedProcess(command, _end(child), *(o.read_text() for o in outputs))


def _run_a_script(command, cwd, strict, outputs, environment):
    gc.freeze()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(environment)
    torch.seed()
    sys.argv[:], sys.path[0] = command, os.path.dirname(command[0])
    if strict:
        warnings.simplefilter("error")
    runpy.run_path(command[0], run_name="__main__")


class ForkedProcess(ChildProcess):
    """An isolated run's child, without the seconds that a new one takes to import torch."""

    def __init__(self, module):
        self.sock, theirs = socket.socketpair()
        with theirs:
            child = _CONTEXT.Process(target=_become, args=(module, theirs, dict(os.environ)))
            child.start()
        self._gone, self._process = False, SimpleNamespace(pid=child.pid, wait=partial(_end, child))


def _become(module, sock, environment):
    gc.freeze()
    os.setsid()
    os.environ.update(environment)
    importlib.import_module(module).main(sock.detach(), os.getppid())


def _end(child):
    child.join()
    code = child.exitcode
    child.close()
    return code


class _Failed(Exception):
    pass


class _Parent:
    def __init__(self, line, logs):
        self.rank, self.logs, self._line = int(os.environ.get("RANK", 0)), logs, line

    def send(self, value):
        self._line.send_bytes(cloudpickle.dumps(value))

    def recv(self):
        return self._line.recv()

    async def says(self):
        return await asyncio.to_thread(self.recv)


def _live(line, job, environment):
    async def checked():
        async with no_leaks():
            with blockbuster_ctx(["asynctrain", "asynctrain_plugins"]):
                return await function(_Parent(line, logs), *args)

    gc.freeze()  # A full collection would copy every page of the fork server.
    own = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""} | environment
    os.environ.update({name: str(value) for name, value in own.items()})
    try:
        function, args = cloudpickle.loads(job)
        with structlog.testing.capture_logs() as logs:
            outcome = asyncio.run(checked())
    except BaseException as error:
        error.add_note(f"In the child:\n{traceback.format_exc()}")
        outcome = _Failed(error)
    line.send_bytes(cloudpickle.dumps(outcome))
