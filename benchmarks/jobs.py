"""Processes of a job, in a network namespace whose loopback interface is the benchmark's own."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

_ports = count(29500)


def enter_a_namespace():
    """Start the script again inside a new one, which goes with it."""
    if "IN_A_NAMESPACE" not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
        os.environ |= {"IN_A_NAMESPACE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # torch would warn that there is no DNS.
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def bytes_sent():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.partition(":")[2].split()[0])


@contextmanager
def job(size):
    """Gives `everywhere(function, *args)`, which returns what that gave in each process."""
    spawn, port = multiprocessing.get_context("spawn"), next(_ports)
    lines, theirs = zip(*(spawn.Pipe() for _ in range(size)), strict=True)
    ranks = [spawn.Process(target=_serve, args=(n, size, port, theirs[n])) for n in range(size)]
    for rank, line in zip(ranks, theirs, strict=True):
        rank.start()
        line.close()

    def everywhere(*call):
        for line in lines:
            line.send(call)
        return [line.recv() for line in lines]

    try:
        yield everywhere
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _serve(rank, size, port, line):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    while True:
        function, *args = line.recv()
        dist.barrier()
        line.send(function(*args))
