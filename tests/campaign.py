"""A state machine that steers a run as it fails. `sessions.py` then checks the guarantees."""

import asyncio
import faulthandler
import gc
import shutil
import tempfile
import threading
import warnings
import weakref
from contextlib import chdir
from pathlib import Path

import hypothesis
import simulated
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scenarios import scenarios
from sessions import LiveSession, Session

PATIENCE = 90
WAYS = st.sampled_from(["awaited", "left running", "cancelled"])
if_live = precondition(lambda machine: isinstance(machine.session, LiveSession))


def run_campaign(make_loop, isolation, sequences, seed=None, device="cpu"):
    """Returns how many sequences were run. Without a `seed`, they are always the same ones."""
    loop, checked, complaints = make_loop(), [], []
    loop.set_exception_handler(lambda loop, context: complaints.append(context))

    def on_the_loop(coroutine):
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE)
        except TimeoutError:
            faulthandler.dump_traceback()
            for task in asyncio.all_tasks(loop):
                task.print_stack()
            raise AssertionError("it hangs") from None

    class Campaign(RuleBasedStateMachine):
        session = None

        @initialize(scenario=scenarios(isolation, device), paused=st.booleans())
        def begin(self, scenario, paused):
            kind = LiveSession if scenario.source == "inbox" else Session
            session = kind(scenario, Path(tempfile.mkdtemp()))
            on_the_loop(session.begin(paused))
            self.session = session

        @rule(steps=st.integers(1, 5), resume=st.booleans())
        def advance(self, steps, resume):
            if resume:
                self.resume()
            on_the_loop(self.session.advance(steps))

        @rule(way=WAYS)
        def pause(self, way):
            on_the_loop(self.session.call(way, self.session.pause))

        @rule()
        def resume(self):
            on_the_loop(self.session.call("awaited", self.session.resume))

        @rule(
            way=WAYS,
            lag=st.sampled_from([0, 3]),
            how=st.sampled_from(["predict", "call", "join", "policy"]),
        )
        def predict(self, way, lag, how):
            on_the_loop(self.session.call(way, lambda: self.session.predict(lag, how)))

        @rule()
        def ask_the_follower(self):
            on_the_loop(self.session.ask_the_follower())

        @rule(way=WAYS)
        def edit(self, way):
            on_the_loop(self.session.call(way, self.session.edit))

        @if_live
        @rule(way=WAYS)
        def restore(self, way):
            on_the_loop(self.session.call(way, self.session.restore))

        @if_live
        @rule(
            way=WAYS,
            are_bad=st.lists(st.booleans(), min_size=1, max_size=9),
            how=st.sampled_from(["trained", "saved", None]),
        )
        def put(self, way, are_bad, how):
            on_the_loop(self.session.call(way, lambda: self.session.put(are_bad, how)))

        @rule(way=WAYS)
        def snapshot(self, way):
            on_the_loop(self.session.call(way, self.session.hold_a_snapshot))

        @rule(way=WAYS)
        def save(self, way):
            on_the_loop(self.session.call(way, self.session.save))

        @rule(way=WAYS, lr=st.sampled_from([0.001, 0.03]))
        def set_the_rate(self, way, lr):
            on_the_loop(self.session.call(way, lambda: self.session.run.set_learning_rate(lr)))

        @rule(steps=st.integers(0, 6), cancellations=st.integers(0, 3))
        def stop_or_cancel(self, steps, cancellations):
            session = self.session
            on_the_loop(session.advance(steps))
            on_the_loop(session.cancel(cancellations) if cancellations else session.stop())

        def teardown(self):
            if (session := self.session) is not None:
                try:
                    on_the_loop(session.end())
                finally:
                    shutil.rmtree(session.folder)
                model, self.session = weakref.ref(session.model), None
                del session
                on_the_loop(asyncio.sleep(0))
                gc.collect()
                assert model() is None, "something holds on to the run"  # 7
                assert not complaints
                checked.append(True)

    options = settings(
        max_examples=sequences,
        stateful_step_count=14,
        derandomize=seed is None,
        phases=[Phase.generate],  # Threads do not repeat themselves, so shrinking would not work.
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The hand-written loop has to round as the replicas do.
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    torch.optim.Adam([torch.zeros(1)])  # Its imports set environment variables.
    gc.freeze()  # Or each sequence's collection would take longer than the sequence.
    try:
        machine = Campaign if seed is None else hypothesis.seed(seed)(Campaign)
        # Hypothesis cannot see what refers to its generator among the frozen objects.
        warnings.filterwarnings("ignore", "It looks like `register_random`")
        with tempfile.TemporaryDirectory() as empty, chdir(empty):  # Nobody else writes there.
            run_state_machine_as_test(machine, settings=options)
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    return len(checked)


def run_on_the_simulated_device(make_loop, sequences, seed=None):
    """The device stays in this process for good."""
    simulated.install(streams=True)
    leaf = torch.ones(1, device="sim", requires_grad=True)
    leaf.register_hook(lambda gradient: threading.current_thread() and None)
    leaf.sum().backward()  # torch starts a thread for the device, which is not a run's leak.
    return run_campaign(make_loop, "thread", sequences, seed, "sim")
