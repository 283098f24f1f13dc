"""examples/agent.py and examples/chat.py."""

import re
import runpy
import signal
import subprocess
import sys

import httpx
import pytest
from helpers import ROOT, hear_ctrl_c, python
from language import make_base, make_tokenizer
from peft import PeftModel

AGENT = ROOT / "examples/agent.py"


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would count as a leak.
    make_tokenizer().save_pretrained(folder := tmp_path / "base")
    make_base().save_pretrained(folder)
    return folder


async def test_the_chat_service_learns_from_a_rating_and_resumes(tiny, tmp_path):
    make_app = runpy.run_path(ROOT / "examples/chat.py")["make_app"]
    question = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
    chances = []
    for step in (1, 2):
        app = make_app(tiny, tmp_path / "saved", "key")
        options = {"base_url": "http://own", "headers": {"authorization": "Bearer key"}}
        async with (
            app.router.lifespan_context(app),
            httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as client,
        ):
            answer = (await client.post("/v1/chat/completions", json=question)).json()
            chances.append(sum(app.state.endpoint.completion(answer["id"]).log_probs))
            rating = {"id": answer["id"], "rating": 1}
            assert (await client.post("/rate", json=rating)).json() == {"step": step}
            assert (await client.post("/rate", json=rating | {"id": "?"})).status_code == 404
            stranger = await client.post("/rate", json=rating, headers={"authorization": ""})
            assert stranger.status_code == 401
    assert chances[1] > chances[0]


def test_the_agent_imports_nothing_of_ours():
    source = (ROOT / "examples/lookup_agent.py").read_text()
    assert re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE) == ["openai"]


RECORDING = """
    import sys
    sys.path.insert(0, sys.argv.pop(1))
    import asyncio, agent, pathlib
    loss, agent.TASKS, agent.GROUP = agent.grpo_loss, agent.TASKS[:12], 3
    tokenizer = agent.AutoTokenizer.from_pretrained(sys.argv[1])
    def recording(model, batch):
        prompt = tokenizer.decode(batch["input_ids"][0])
        print("trained", prompt.split("my ")[1].split(".")[0], flush=True)
        return loss(model, batch)
    agent.grpo_loss = recording
    agent.reward = lambda thing, answer, numbers=iter(range(9999)): next(numbers)
    asyncio.run(agent.main(pathlib.Path("saved"), sys.argv[1], 1, 0))
"""


@pytest.mark.slow
def test_a_stop_and_a_resume_repeat_and_skip_no_task(tiny, tmp_path):
    (script := tmp_path / "recording.py").write_text(RECORDING.replace("\n    ", "\n"))
    command = [sys.executable, script, AGENT.parent, tiny]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(command, **options) as process:
        first = [next(line for line in process.stdout if "trained " in line) for _ in range(3)]
        process.send_signal(signal.SIGINT)
        said = "".join(first) + process.stdout.read()
    rest = python(*command[1:], cwd=tmp_path).stdout
    before, after = (re.findall(r"^trained (\w+)", each, re.MULTILINE) for each in (said, rest))
    assert after and len(before + after) == len(set(before + after)) == 12
    assert PeftModel.from_pretrained(make_base(), tmp_path / "saved/adapter")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", "012")
def test_the_agents_held_out_reward_rises(seed, tmp_path):
    print((done := python(AGENT, "--seed", seed, cwd=tmp_path, timeout=890)).stdout)
    before, after = map(float, re.findall(r"held-out reward .*: (.*)", done.stdout))
    assert after > before + 0.1
