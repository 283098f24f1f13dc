import asyncio
import dataclasses
import itertools
import json
import re
import signal
import subprocess
import sys

import pytest
import torch
from helpers import hear_ctrl_c, python
from torch import nn

from asynctrain.cli import main
from asynctrain.perf import Measurement, Settings, make_network, memory, networks, workload
from asynctrain.perf.measurement import speed_of

LINE = (
    r"\[Epoch (\d+) (\d+)/(\d+)\]\[Iteration (\d+)\]\[Wall Clock [\d.]+s\] Trained (\d+) records "
    r"in [\d.]+ seconds\. Throughput is [\d.]+ records/second\. Loss is ([\d.]+)\."
)
SIZES = {
    "inception_v1": (13_378_280, 6_998_552),
    "inception_v2": (16_083_992, 11_204_936),
    "vgg16": (138_357_544, None),
    "vgg19": (143_667_240, None),
}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture
def small(monkeypatch):
    """A network that takes no time stands in for vgg16. Returns the batches that it is given."""
    seen = []

    def make():
        pool = nn.AdaptiveAvgPool2d(1)
        pool.register_forward_pre_hook(lambda _, x: None if x[0].is_meta else seen.append(x[0]))
        return nn.Sequential(pool, nn.Flatten(), nn.Linear(3, 1000), nn.LogSoftmax(1))

    monkeypatch.setitem(networks.NETWORKS, "vgg16", make)
    return seen


async def command(line):
    return await asyncio.to_thread(main, ["perf", *line.split()])


@pytest.fixture(autouse=True)
def _neither_blocks_nor_leaks():
    """The command has a loop of its own, on which it prints."""


@pytest.mark.parametrize("name", SIZES)
def test_a_network_has_its_published_size(name):
    with torch.device("meta"):
        network = make_network(name)
        output = network(torch.empty(2, 3, 224, 224))
    whole, without_side_heads = SIZES[name]
    assert count(network) == whole
    assert output.shape == (2, 3000 if without_side_heads else 1000)
    if without_side_heads:
        assert whole - count(network.heads[:2]) == without_side_heads


def test_the_main_head_comes_first():
    network = make_network("inception_v1")
    output = network(torch.rand(1, 3, 224, 224))
    torch.testing.assert_close(output.view(3, 1000).exp().sum(1), torch.ones(3))
    output[0, 0].backward()
    assert [bool(head[-2].bias.grad.any()) for head in network.heads] == [False, False, True]


def test_settings_have_bigdls_defaults_in_any_case_and_are_frozen():
    assert dataclasses.astuple(Settings())[:6] == (128, 5, "float", "inception_v1", "random", 10**4)
    assert Settings(model="VGG16", type="Double") == Settings(model="vgg16", type="double")
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().batch_size = 1
    with pytest.raises(ValueError, match="one of random, constant; got 'noise'"):
        Settings(input_data="noise")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-m resnet", "inception_v1.*inception_v2.*vgg16.*vgg19"),
        ("-t half", "float.*double"),
        ("-d noise", "random.*constant"),
        ("--sync progress", "gradient_averaging, parameter_averaging, parameter_server"),
        ("-b 0", "at least 1"),
        ("--records -5", "at least 1"),
        ("-b 3 --replicas 2", "multiple of 2"),
        ("--device tpu", '"cpu"'),
        ("--device cuda:99", "not on this machine"),
    ],
)
def test_a_bad_value_gets_the_choices(flags, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["perf", *flags.split()])
    assert re.search(advice, capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize(
    "flags", ["", "--replicas 2", "--replicas 2 --sync Parameter-Server", "-d CONSTANT"]
)
async def test_each_iteration_gets_a_line(small, flags, capsys):
    assert await command(f"-m VGG16 -b 4 -e 2 --records 10 {flags}") == 0
    output = capsys.readouterr().out
    lines = [tuple(map(float, found)) for found in re.findall(LINE, output)]
    expected = [(1 + n // 3, 4 + n % 3 * 4, 10, n + 1, 4) for n in range(6)]
    assert [line[:5] for line in lines] == expected
    assert "over 4 iteration(s), after 2 of warm-up" in output
    assert sum(map(len, small)) == 24 and all(torch.equal(small[0], each) for each in small)
    assert bool((small[0] == 0.01).all()) == ("CONSTANT" in flags)


def test_the_warm_up_is_left_out_unless_it_is_all_there_is():
    speed = speed_of([100, 50, 1, 2, 4], 8, 0)
    assert (speed.records_per_second, speed.spread, speed.warm_up) == (4, (3, 6), 2)
    assert speed_of([2], 8, 0).records_per_second == 4
    assert speed_of([], 8, 0).records_per_second is None


@pytest.mark.slow
def test_json_is_all_of_standard_output():
    flags = "-b 1 -e 1 --records 2 -t DOUBLE --json --baseline"
    done = python("-m", "asynctrain", "perf", *flags.split())
    found = json.loads(done.stdout)
    assert (found["parameters"], found["dtype"]) == (13_378_280, "float64")
    assert Settings(**found["settings"]).type == "double" and not found["interrupted"]
    assert found["ratio"] == found["records_per_second"] / found["baseline"]["records_per_second"]
    assert min(found["peak_memory_bytes"], found["baseline"]["peak_memory_bytes"]) > 16 * 13e6
    assert [round(float(line[-1])) for line in re.findall(LINE, done.stderr)] == [7, 7]


def test_ctrl_c_prints_the_summary_so_far():
    arguments = [sys.executable, "-m", "asynctrain", "perf", "-b", "1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, preexec_fn=hear_ctrl_c, **pipes) as process:
        assert re.match(LINE, process.stderr.readline())
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    found = json.loads(output)
    assert process.returncode == 130 and "Traceback" not in errors
    assert found["interrupted"] and found["records_per_second"] and found["peak_memory_bytes"]


async def test_a_batch_too_large_is_refused_before_it_is_made(capsys):
    assert await command("-b 10000000") == 1
    advice = re.search(r"needs about .* GB.*Lower the batch size.* (\d+)", capsys.readouterr().err)
    memory.check_room(Settings(batch_size=int(advice[1])), torch.device("cpu"))


async def test_so_is_one_that_only_the_allocator_refuses(monkeypatch):
    monkeypatch.setattr(memory, "check_room", lambda *args: None)
    with pytest.raises(MemoryError, match="Lower the batch size"):
        await Measurement(Settings(batch_size=10**12)).run()


async def test_tuning_keeps_what_is_faster_and_survives_what_fails(small, monkeypatch):
    rates = {(): 10, (workload.CHANNELS_LAST,): 20, (workload.FUSED, workload.CHANNELS_LAST): 20.1}
    fit, said = Measurement._fit, []

    async def scripted(self, stopwatch, tuning, steps):
        if workload.COMPILED in tuning:
            raise RuntimeError("no compiler")
        timings = await fit(self, stopwatch, tuning, steps)
        stopwatch.seconds = [1 / rates[tuple(sorted(tuning))]]
        return timings

    monkeypatch.setattr(Measurement, "_fit", scripted)
    settings = Settings(model="vgg16", batch_size=2, records=2, max_epoch=1, tuned=True)
    summary = await Measurement(settings, said.append).run()
    assert summary.tuning == ["channels-last"] and "Tuned with: channels-last." in str(summary)
    assert small[-1].is_contiguous(memory_format=torch.channels_last)
    assert any("compilation failed" in line and "no compiler" in line for line in said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "data"),
    list(itertools.product(SIZES, ["float", "double"], ["random", "constant"])),
)
def test_every_network_trains(model, kind, data):
    flags = f"-m {model} -t {kind} -d {data} -b 1 -e 1 --records 2 --json"
    done = python("-m", "asynctrain", "perf", *flags.split())
    assert json.loads(done.stdout)["parameters"] == SIZES[model][0]
    losses = [float(line[-1]) for line in re.findall(LINE, done.stderr)]
    assert len(losses) == 2 and all(5 < loss < 9 for loss in losses)
