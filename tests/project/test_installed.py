"""From a wheel and from a git URL, in a fresh environment outside the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from children import free_port
from helpers import ROOT, hear_ctrl_c, last_number
from safetensors.torch import load_file
from test_docs import BLOCKS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.variables["GLOO_SOCKET_IFNAME"] = "lo"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.run("pip", "install", "torch==2.13.0")
        self.run("pip", "wheel", "--no-deps", ROOT)
        (self.wheel,) = folder.glob("*.whl")
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "quick_start.py").write_text(BLOCKS["README-0"])

    def start(self, program, *arguments, **options):
        command = [self.folder / "venv" / "bin" / program, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, **pipes, **options)

    def run(self, *command, status=0):
        with self.start(*command) as process:
            done = subprocess.CompletedProcess(command, 0, *process.communicate())
        assert process.returncode == status, done.stdout + done.stderr
        return done


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Without extras, until `full` is first used."""
    yield Environment(folder := tmp_path_factory.mktemp("installed"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def full(bare):
    bare.run("pip", "uninstall", "-y", "asynctrain")
    bare.run("pip", "install", f"{bare.wheel}[examples,llm]")
    return bare


def test_the_wheel_holds_two_typed_packages_and_nothing_else(bare):
    with zipfile.ZipFile(bare.wheel) as wheel:
        names = wheel.namelist()
    tops = {Path(name).parts[0] for name in names if ".dist-info/" not in name}
    assert tops == {"asynctrain", "asynctrain_plugins"}
    assert {f"{top}/py.typed" for top in tops} <= set(names)


@pytest.mark.parametrize("origin", ["git", "wheel"])
def test_the_quick_start_and_the_command_run(bare, origin):
    bare.run("pip", "uninstall", "-y", "asynctrain")
    bare.run("pip", "install", bare.wheel if origin == "wheel" else f"git+{ROOT.as_uri()}")
    where = bare.run("python", "-c", "import asynctrain; print(asynctrain.__file__)").stdout
    assert where.startswith(str(bare.folder))
    assert last_number(bare.run("python", "quick_start.py")) > 0.9
    assert "FAILED" not in bare.run("asynctrain", "plugins").stdout
    flags = ["-b", "1", "-e", "1", "--records", "1"]
    assert "13,378,280 parameters" in bare.run("asynctrain", "perf", *flags).stdout


def test_a_missing_extra_names_the_command(bare):
    bare.run("pip", "install", bare.wheel)
    extras = dict.fromkeys(
        ["digits.py", "tables.py", "search.py", "service", "stream.py", "deploy", "federated.py"],
        "examples",
    )
    extras |= {"service/send_digits.py": "examples", "finetune.py": "transformers"}
    extras |= {"ppo.py": "examples", "grpo.py": "llm", "agent.py": "examples,llm"}
    extras |= {"chat.py": "examples,llm"}
    for example, extra in extras.items():
        said = bare.run("python", f"examples/{example}", status=1).stderr
        assert f'pip install ".[{extra}]"' in said and "Traceback" not in said
    program = (
        "import asyncio; from asynctrain import Orchestrator, testing; "
        "from asynctrain_plugins import TensorBoard; "
        "run = Orchestrator(testing.tiny_recipe(), plugins=[TensorBoard('logs')]); "
        "asyncio.run(run.fit(testing.tiny_data()))"
    )
    said = bare.run("python", "-c", program, status=1).stderr
    assert "pip install tensorboard" in said


@pytest.mark.parametrize(
    ("example", "least"),
    [
        ("digits", 0.95),
        ("tables", 0.9),
        ("by_hand", 0.98),
        ("search", 0.95),
        ("custom_stage", 0.9),
        ("fashion_mnist", 0.84),
    ],
)
def test_an_example(full, example, least):
    done = full.run("python", f"examples/{example}.py")
    assert least <= last_number(done) <= 1
    print(done.stdout)
    if example == "search":
        assert done.stdout.count("stopped at") >= 8 and done.stdout.count("finished at") >= 2


def test_the_examples_for_several_machines(full):
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert last_number(full.run("torchrun", *job, "examples/digits_job.py", "job")) >= 0.95
    with full.start("asynctrain", "serve") as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert last_number(full.run("python", "examples/digits_worker.py", address)) >= 0.95
        finally:
            server.terminate()


def test_a_plugin_in_a_package_of_its_own(full):
    full.run("pip", "install", "./examples/spike_guard[test]")
    listed = full.run("asynctrain", "plugins").stdout
    assert re.search(r"spike_guard +spike-guard 1\.0 +Skips an update", listed)
    assert "2 passed" in full.run("pytest", "examples/spike_guard").stdout


def test_distilgpt2_learns_resumes_exactly_and_loads_again(full):
    command = ["python", "examples/finetune.py", "--steps", "20", "--folder"]
    print(whole := full.run(*command, "whole").stdout)
    first, middle, last = map(float, re.findall(r"perplexity .*: (.*)", whole))
    assert first > middle > last
    with full.start(*command, "broken", preexec_fn=hear_ctrl_c) as process:
        next(line for line in process.stderr if re.search(r"step \d+/20", line))
        process.send_signal(signal.SIGINT)
        assert re.search(r"stopped at step (1?\d) ", process.communicate()[1])
    assert full.run(*command, "broken").stdout.replace("broken", "whole") == whole
    one, other = (
        load_file(full.folder / n / "model/model.safetensors") for n in ("whole", "broken")
    )
    assert one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)
    again = full.run(*command[:2], "--steps", "1", "--model", "whole/model").stdout
    assert f"as pretrained: {last:.2f}" in again


def test_distilgpt2_learns_when_it_is_sharded(full):
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["examples/finetune.py", "--steps", "10", "--folder", "sharded"]
    print(said := full.run("torchrun", *job, *command, "--shard").stdout)
    first, last = map(float, re.findall(r"perplexity .*: (.*)", said))
    assert first > last
    again = full.run("python", command[0], "--steps", "1", "--model", "sharded/model").stdout
    assert f"as pretrained: {last:.2f}" in again
