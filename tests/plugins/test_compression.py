import math

import pytest
import torch
from helpers import assert_same, messages, plain_loop, scalar_recipe, server, stop_at
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asynctrain import Loss, Orchestrator
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, Quantize, Threshold, TopK
from asynctrain_plugins.compression import add_decoded

CODECS = [TopK(0.01), TopK(0.9), Threshold(), Quantize(16), Quantize(8), Quantize(4)]


def noise(size, seed=0, dtype=torch.float32):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def through(codec, values, state=None):
    payload = codec.encode(values, {} if state is None else state)
    return codec.decode(payload, len(values)), sum(tensor.nbytes for tensor in payload)


@pytest.mark.parametrize("codec", CODECS)
@given(
    st.sampled_from([1, 2, 255, 257, 2**15, 2**15 + 1, 70_001]),
    st.sampled_from([0.0, 1e-42, 1e-9, 1.0, 1e30]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_what_is_left_out_is_less_than_the_whole(codec, size, scale, dtype):
    values = noise(size, dtype=dtype) * scale
    before = values.clone()
    received, _ = through(codec, values)
    assert torch.equal(values, before) and received.shape == values.shape
    left, whole = (values.double() - received).norm(), values.double().norm()
    assert left < whole or (left == whole and scale < 1e-38)


def test_topk_sends_the_largest_exactly_in_six_bytes_each():
    values = noise(100_000)
    received, size = through(TopK(0.01), values)
    assert torch.equal(received, values * (values.abs() >= values.abs().topk(1000).values[-1]))
    assert size == 1000 * 6 + 4 * 4


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_quantize_is_within_half_a_level_of_each_blocks_own_scale(bits):
    values = torch.cat([noise(256) * 1e3, noise(255) * 1e-3])
    received, size = through(Quantize(bits), values)
    for block, got in zip(values.split(256), received.split(256), strict=True):
        assert (block - got).abs().max() <= 0.51 * block.abs().max() / (2 ** (bits - 1) - 1)
    assert size == math.ceil(511 * bits / 8) + 2 * 4


def test_the_threshold_starts_at_1e_4_and_moves_only_to_keep_the_fraction_in_bounds():
    state, values = {}, noise(100_000)
    received, size = through(Threshold(), values * 3.5e-5, state)
    sent = values.abs() * 3.5e-5 >= 1e-4
    assert state == {"threshold": 1e-4} and torch.equal(received.sign(), values.sign() * sent)
    assert size == 2 * sent.sum() + 4 * 4 + 4
    for scale, count in [(1.0, 1000), (1e-9, 10)]:
        assert through(Threshold(), values * scale, state)[0].count_nonzero() == count
        assert 2 * scale < state["threshold"] < 5 * scale


def linear(**changes):
    """The gradient is the batch, whatever the weights."""

    def make():
        return nn.ParameterList([torch.zeros(1000, dtype=torch.float64)])

    return scalar_recipe(model=make, loss=lambda model, x: Loss(model[0] @ x, 1), **changes)


def gradients(count):
    return [noise(1000, seed, torch.float64) for seed in range(count)]


@pytest.mark.parametrize("codec", CODECS)
async def test_residuals_lose_nothing_and_bytes_are_those_of_the_payloads(codec):
    sizes = []

    class Measured:
        decode = codec.decode

        def encode(self, values, state):
            payload = codec.encode(values, state)
            sizes.append(sum(tensor.nbytes for tensor in payload))
            return payload

    sync, data = server(compression=Measured()), gradients(12)
    result = await Orchestrator(linear(), replicas=2, plugins=[sync]).fit(data)
    assert_same(result.model[0], -sum(data) / 2, 1e-12)
    stats, dense = sync.server.stats, 4 * 8000  # For each replica, the first weights and the last.
    assert len(sizes) == 2 * 12
    assert stats.bytes_pushed + stats.bytes_pulled == sum(sizes) + dense + 2 * 8000


async def test_a_replica_keeps_what_it_has_yet_to_send_and_so_does_not_learn_it_twice():
    recipe = tiny_recipe(model=lambda: nn.Linear(4, 3).double())
    data = [(x.double(), y) for x, y in tiny_data(30)]
    result = await Orchestrator(recipe, plugins=[server(2, TopK(0.1))], seed=0).fit(data)
    assert_same(result.model, plain_loop(recipe, data), 1e-12)


@pytest.mark.parametrize("codec", [TopK(0.01), Threshold()])
async def test_residuals_survive_a_resume_and_a_nan(codec, tmp_path, logs):
    data, recipe = gradients(8), linear(skip_nonfinite=False)
    data[2][5] = math.nan
    for extra in ([stop_at(5)], []):
        plugins = [server(compression=codec), Checkpointer(tmp_path), *extra]
        result = await Orchestrator(recipe, plugins=plugins).fit(data, resume_from=tmp_path)
    assert_same(result.model[0], -sum(data[:2] + data[3:]), 1e-12)
    assert messages(logs) == ["left a replica out of this sync: its weights are not finite"]


class Halves:
    def encode(self, values, state):
        return [values.half()]

    def decode(self, payload, size):
        return payload[0]


@pytest.mark.parametrize(
    ("method", "fault"), [("encode", "a list of tensors"), ("decode", r"shape \[1000\]")]
)
async def test_a_codec_that_breaks_the_protocol_is_told_how(method, fault):
    broken = type("Mine", (Halves,), {method: lambda self, *args: torch.zeros(1)})()
    with pytest.raises((TypeError, ValueError), match=f"Mine.{method} must return.*{fault}"):
        await Orchestrator(linear(), plugins=[server(compression=broken)]).fit(gradients(1))


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: TopK(10), "fraction=0.01"),
        (lambda: Quantize(2), r"Quantize\(8\)"),
        (lambda: server(compression="topk"), r"TopK\(0.01\)"),
        (lambda: server(compression=Threshold), r"Threshold\(\)"),
    ],
)
def test_settings_that_make_no_sense(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        make()


@pytest.mark.parametrize("kind", ["noise", "mostly zeros", "large only where it samples", "equal"])
def test_topk_of_a_long_vector_is_exact_whatever_its_sample_shows(kind):
    values = noise(5 * 2**15)
    if kind == "mostly zeros":
        values[100:] = 0
    elif kind == "large only where it samples":
        values[::5] *= 1000
    elif kind == "equal":
        values = values.sign()
    received, _ = through(TopK(0.01), values)
    count = math.ceil(len(values) / 100)
    assert torch.equal(received.abs().topk(count).values, values.abs().topk(count).values)
    assert received.count_nonzero() <= count and torch.equal(received, values * (received != 0))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adding_in_place_has_the_bits_of_decoding_first(codec, dtype):
    values, total = noise(2**17 + 301, dtype=dtype), noise(2**17 + 301, 1, dtype)
    payload = codec.encode(values, {})
    expected = total - codec.decode(payload, len(values))
    add_decoded(codec, payload, total, sign=-1)
    assert torch.equal(total, expected)
