"""examples/deploy and examples/notebook.ipynb."""

import asyncio
import os
import runpy
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import httpx
import nbformat
import pytest
import torch
from children import free_port
from helpers import ROOT, python

from asynctrain import follow, list_checkpoints

PIXELS = list(range(16)) * 4


@pytest.mark.slow
async def test_the_workers_answer_while_the_trainer_is_killed_and_checkpoints_go(tmp_path):
    async def ask(client):
        """Its requests go one by one, and each over a new connection."""
        latest = defaultdict(int)
        while not is_over.is_set():
            answer = (await client.post(url, json={"pixels": PIXELS})).raise_for_status().json()
            assert answer["step"] >= latest[answer["worker"]]
            latest[answer["worker"]] = answer["step"]
            answers.append(answer)
            answered.set()

    async def until(condition):
        while not condition():
            answered.clear()
            await answered.wait()

    async def witness(served):
        while True:
            answer = await served.predict(torch.tensor([PIXELS]) / 16)
            expected[answer.step] = answer.output[0]
            await served.wait_for_step(answer.step + 1)

    async def kill_the_trainer():
        await until(lambda: len({each["worker"] for each in answers}) == 2)
        await until(lambda: answers[-1]["step"] >= answers[0]["step"] + 30)
        os.kill(int((await asyncio.to_thread(both.stdout.readline)).split()[-1]), signal.SIGKILL)
        last = (await asyncio.to_thread(list_checkpoints, tmp_path))[-1].step
        await until(lambda: answers[-1]["step"] >= last + 30)
        is_over.set()

    url = f"http://127.0.0.1:{(port := free_port())}/predict"
    command = [sys.executable, ROOT / "examples/deploy", "--folder", tmp_path, "--port", str(port)]
    build = runpy.run_path(ROOT / "examples/deploy/digits_model.py")["build"]
    answers, expected, answered, is_over = [], {}, asyncio.Event(), asyncio.Event()
    options = {
        "timeout": 90,
        "limits": httpx.Limits(max_keepalive_connections=0),
        "trust_env": False,
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as both:
        try:
            async with (
                follow(tmp_path, model=build, every=0.02) as served,
                httpx.AsyncClient(**options) as client,
                asyncio.TaskGroup() as group,
            ):
                watching = group.create_task(witness(served))
                while both.poll() is None and not answers:
                    with suppress(httpx.ConnectError):
                        answers.append((await client.post(url, json={"pixels": PIXELS})).json())
                    await asyncio.sleep(0.1)
                await asyncio.gather(kill_the_trainer(), *(ask(client) for _ in range(3)))
                watching.cancel()
        finally:
            both.terminate()
    checked = [each for each in answers if each["step"] in expected]
    assert both.returncode == 0 and len(checked) > len(answers) / 2
    for each in checked:
        torch.testing.assert_close(torch.tensor(each["scores"]), expected[each["step"]])
    assert len(await asyncio.to_thread(list_checkpoints, tmp_path)) == 2


RUN_IT = """
    import sys, nbclient, nbformat
    book = nbformat.read(sys.argv[1], 4)
    nbclient.NotebookClient(book, timeout=100, allow_errors=True).execute()
    nbformat.write(book, sys.argv[1])
"""
INTERRUPTED = """
import asyncio, os, signal
asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
await run.wait()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_notebook_runs_and_an_interrupted_cell_leaves_the_run_alive(tmp_path):
    book = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    book.cells.insert(4, nbformat.v4.new_code_cell(INTERRUPTED))
    nbformat.write(book, path := tmp_path / "notebook.ipynb")
    assert (done := python(path, source=RUN_IT, cwd=tmp_path)).returncode == 0, done.stderr
    cells = [each.outputs for each in nbformat.read(path, 4).cells if each.cell_type == "code"]
    _, plotted, interrupted, steered, predicted, closed = cells
    assert "validation/accuracy" in plotted[0].data["text/plain"] and "image/png" in plotted[1].data
    assert interrupted[-1].ename in ("CancelledError", "KeyboardInterrupt")
    assert "<Run running" in steered[0].data["text/plain"]
    assert float(predicted[0].text.split()[-1]) > 0.8
    assert "<Run stopped" in closed[0].data["text/plain"]
