"""The calls between a host and its child."""

import asyncio
import socket
import threading

from asynctrain.runtime.children.connection import Connection

ARRIVED = threading.Event()


def arrive():
    ARRIVED.set()


class Last:
    """Says when the other side has unpacked it, and so everything that was sent before it."""

    def __reduce__(self):
        return arrive, ()


class Steered:
    def __init__(self):
        self.calls = []

    async def pause(self):
        self.calls.append("pause")
        await asyncio.Event().wait()

    def on_resume(self):
        self.calls.append("resume")

    def on_last(self, _):
        self.calls.append("last")

    async def list_calls(self):
        return self.calls


async def test_calls_that_reach_a_busy_loop_together_begin_in_the_order_they_were_made():
    failures, owners = [], [Steered(), Steered()]
    host, child = (
        Connection(sock, owner, lambda: None, failures.append, lambda *_: TypeError())
        for sock, owner in zip(socket.socketpair(), owners, strict=True)
    )
    ARRIVED.clear()
    asking = [host.ask("pause"), host.ask("pause")]
    try:
        # Driven by hand, so that the loop takes no turn until all of them have arrived.
        asking[0].send(None)
        host.tell("resume")
        asking[1].send(None)
        asking[1].close()  # This cancels the other side's call.
        host.tell("last", Last())
        assert ARRIVED.wait(30)
        assert await host.ask("list_calls") == ["pause", "resume", "pause", "last"]
    finally:
        asking[0].close()
        await host.close()
        await child.close()
    assert not failures
