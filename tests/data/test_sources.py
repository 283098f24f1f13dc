"""Sources as users bring them: with epochs to be told, reused buffers, state and errors."""

import asyncio
import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import scipy.sparse
import torch
from datasets import Dataset as Table
from helpers import Boom, mean_loss, messages, notes, scalar_recipe, stop_at, stream, values
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from asynctrain import (
    Arrays,
    CheckpointError,
    EpochEnded,
    EpochStarted,
    Orchestrator,
    Partitions,
    PostUpdate,
    PreUpdate,
    hook,
)
from asynctrain.batch import copy_batch, tensors_in
from asynctrain.testing import Gate, Recorder
from asynctrain_plugins import Checkpointer, GradientAveraging

# torchdata 0.11 calls something that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def rows_of(batch):
    return next(tensors_in(batch)).float()


RECIPE = scalar_recipe(loss=lambda model, batch: mean_loss(model, rows_of(batch)))


async def rows_trained(source, *plugins, seed=0, **options):
    """For each epoch, its rows in the order in which they were trained on."""
    seen = collections.defaultdict(list)

    @hook(PreUpdate)
    def note(event, ctx):
        seen[event.epoch] += [row for batch in ctx.batches for row in rows_of(batch).tolist()]

    await Orchestrator(RECIPE, seed=seed, plugins=[note, *plugins]).fit(source, **options)
    return dict(seen)


def table_stream(buffer_size=None):
    """`datasets` does not save what is in a shuffle buffer, so only a buffer of 1 resumes."""
    rows = Table.from_dict({"x": list(range(8))}).to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else rows


def distributed(kind=DistributedSampler, **options):
    rows = TensorDataset(torch.arange(8))
    sampler = kind(rows, num_replicas=1, rank=0)
    if options.pop("batched", False):
        return DataLoader(rows, batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False))
    return DataLoader(rows, 2, sampler=sampler)


def by_hand(loader, teller, epochs):
    orders = {}
    for index, epoch in enumerate(epochs, 1):
        teller.set_epoch(epoch)
        orders[index] = [row for batch in loader for row in rows_of(batch).tolist()]
    return orders


TOLD = {
    "stream": (lambda: DataLoader(table_stream(8), 2), lambda loader: loader.dataset),
    "sampler": (distributed, lambda loader: loader.sampler),
    "batch sampler": (
        lambda: distributed(batched=True),
        lambda loader: loader.batch_sampler.sampler,
    ),
}


@pytest.mark.parametrize("kind", TOLD)
async def test_set_epoch_gives_each_epoch_its_order(kind):
    make, teller = TOLD[kind]
    expected = by_hand(loader := make(), teller(loader), range(3))
    assert len(set(map(tuple, expected.values()))) == 3
    loader = make()
    for _ in range(2):
        assert await rows_trained(loader, epochs=3) == expected


async def test_an_epoch_that_the_user_sets_wins():
    expected = by_hand(loader := distributed(), loader.sampler, [10, 11])
    loader = distributed()
    own = hook(EpochStarted)(lambda event, ctx: loader.sampler.set_epoch(9 + event.epoch))
    assert await rows_trained(loader, own, epochs=2) == expected
    (loader := distributed()).sampler.set_epoch(10)
    assert await rows_trained(loader, epochs=2) == expected


async def test_an_async_source_is_told_its_epoch(orchestrate):
    class Told:
        def set_epoch(self, epoch):
            self.number = epoch

        def __aiter__(self):
            return stream(values(10**self.number))

    assert (await orchestrate().fit(Told(), epochs=3)).model.w.item() == -111


def reusing(make, count=8, slots=1):
    buffers = [np.zeros(1, np.float32) for _ in range(slots)]
    batches = [make(buffer) for buffer in buffers]
    for number in range(count):
        buffers[number % slots][:] = number
        yield batches[number % slots]


def refilling_a_dict(count):
    batch = {}
    for number in range(count):
        batch["x"] = torch.tensor([float(number)])
        yield batch


def reusing_from_half_way(count):
    buffer = torch.zeros(1)
    for number in range(count):
        yield (buffer if number > count // 2 else buffer.clone()).fill_(number)


REUSERS = {
    "late": reusing_from_half_way,
    "array": lambda count: reusing(lambda buffer: buffer, count),
    "tensor in a dict": lambda count: reusing(
        lambda buffer: {"x": torch.from_numpy(buffer)}, count
    ),
    "ring": lambda count: reusing(lambda buffer: (buffer,), count, slots=5),
    "dict": refilling_a_dict,
}


@pytest.mark.parametrize("wrap", [iter, stream])
@pytest.mark.parametrize(("prefetch", "accumulate"), [(16, 1), (0, 4), (3, 2)])
@pytest.mark.parametrize("kind", REUSERS)
async def test_a_source_that_reuses_its_buffer_trains_on_what_it_yielded(
    kind, prefetch, accumulate, wrap
):
    seen = await rows_trained(wrap(REUSERS[kind](60)), prefetch=prefetch, accumulate=accumulate)
    assert seen == {1: list(range(60))}


async def test_evaluate_and_a_collate_function_may_reuse_a_buffer_too():
    mean = scalar_recipe(loss=lambda model, batch: batch.mean())
    assert await Orchestrator(mean).evaluate(REUSERS["array"](8)) == {"loss": 3.5}
    buffer = torch.zeros(2)
    loader = DataLoader(torch.arange(8.0), 2, collate_fn=lambda rows: torch.stack(rows, out=buffer))
    assert await rows_trained(loader, accumulate=4) == {1: list(range(8))}


def test_a_copied_batch_keeps_its_types_and_the_objects_that_are_no_arrays():
    @dataclasses.dataclass
    class Record:
        x: object

    class Frozen(collections.abc.Mapping):
        def __init__(self, **entries):
            self.entries = entries

        __getitem__ = lambda self, key: self.entries[key]  # noqa: E731
        __iter__ = lambda self: iter(self.entries)  # noqa: E731
        __len__ = lambda self: len(self.entries)  # noqa: E731

    x, token = torch.zeros(1), object()
    pair = collections.namedtuple("Pair", "x token")
    batch = [
        Record(x),
        Frozen(x=x),
        collections.UserDict(x=x),
        pair(x, token),
        types.SimpleNamespace(x=x),
    ]
    copy = copy_batch(batch)
    x += 1
    assert list(map(type, copy)) == list(map(type, batch)) and copy[3].token is token
    assert [copy[0].x, copy[1]["x"], copy[2]["x"], copy[3].x, copy[4].x] == [0] * 5


class Counting:
    """A sampler whose state is its number of passes, from which it takes its order."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class CountingWithState(Counting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Noisy(Dataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        noise = self.numpy.random() + self.python.random()
        return index + torch.rand((), generator=self.generator) + noise


class Positioned:
    """Its state at an epoch's end is that of a finished epoch. It draws from the run's stream."""

    def __init__(self):
        self.position, self.loaded = 0, 0

    def __iter__(self):
        self.position, self.loaded = self.loaded, 0
        while self.position < 4:
            self.position += 1
            yield self.position + torch.rand(2)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = self.position = state["position"]


class AsyncPositioned:
    def __init__(self):
        self.position, self.loaded = 0, 0

    async def __aiter__(self):
        self.position, self.loaded = self.loaded, 0
        while self.position < 4:
            self.position += 1
            yield torch.tensor([self.position])

    state_dict, load_state_dict = Positioned.state_dict, Positioned.load_state_dict


RESUMABLE = {
    "StatefulDataLoader over a stream": lambda: StatefulDataLoader(table_stream(), 2),
    "the same, shuffled": lambda: StatefulDataLoader(table_stream(1), 2),
    "StatefulDataLoader over rows": lambda: StatefulDataLoader(
        torch.arange(8), 2, shuffle=True, generator=torch.Generator().manual_seed(0)
    ),
    "DistributedSampler": distributed,
    "StatefulDistributedSampler": lambda: distributed(StatefulDistributedSampler),
    "sampler with a state": lambda: DataLoader(torch.arange(8), 2, sampler=CountingWithState()),
    "dataset with generators": lambda: DataLoader(torch.utils.data.Subset(Noisy(), range(8)), 2),
    "iterable with a position": Positioned,
    "async iterable with a position": AsyncPositioned,
}


@pytest.mark.parametrize("stop", [3, 4, "the first epoch's end", 6, 8])
@pytest.mark.parametrize("kind", RESUMABLE)
async def test_a_source_resumes_at_any_point(kind, stop, tmp_path, logs):
    whole = await rows_trained(RESUMABLE[kind](), epochs=3)
    stopper = (
        stop_at(stop) if isinstance(stop, int) else hook(EpochEnded)(lambda e, ctx: ctx.stop())
    )
    first = await rows_trained(RESUMABLE[kind](), Checkpointer(tmp_path), stopper, epochs=3)
    rest = await rows_trained(RESUMABLE[kind](), epochs=3, resume_from=tmp_path)
    assert {epoch: first.get(epoch, []) + rest.get(epoch, []) for epoch in (1, 2, 3)} == whole
    assert not messages(logs)


async def resume_in_epoch_2(make, folder, other=None):
    await rows_trained(make(), Checkpointer(folder), stop_at(6), epochs=3)
    await rows_trained((other or make)(), epochs=3, resume_from=folder)


async def test_a_replay_that_gives_other_batches_is_noticed(tmp_path, logs):
    await resume_in_epoch_2(lambda: DataLoader(torch.arange(8), 2, sampler=Counting()), tmp_path)
    (warning,) = messages(logs)
    assert "its batch 2 is not the one that was trained on" in warning


async def test_a_samplers_state_that_cannot_be_saved_is_refused(tmp_path):
    class Odd(CountingWithState):
        def state_dict(self):
            return {"passes": object()}

    loader = DataLoader(torch.arange(8), 2, sampler=Odd())
    with pytest.raises(CheckpointError, match=r"\['passes'\] is a object"):
        await rows_trained(loader, Checkpointer(tmp_path), epochs=2)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: Arrays(x, batch_size=2),
        lambda x: list(x.split(2)),
        lambda x: DataLoader(TensorDataset(x), 2),
    ],
)
@pytest.mark.parametrize("other", [torch.arange(7), torch.tensor([*range(7), 9])])
async def test_other_rows_in_as_many_batches_get_a_warning(cut, other, tmp_path, logs):
    await resume_in_epoch_2(lambda: cut(torch.arange(8)), tmp_path, lambda: cut(other))
    (warning,) = messages(logs)
    assert "its rows" in warning


async def test_a_loss_that_works_on_its_batch_in_place_gets_no_false_warning(tmp_path, logs):
    recipe = scalar_recipe(loss=lambda model, batch: mean_loss(model, batch.mul_(2)))
    source = Arrays(torch.arange(8.0), batch_size=2)
    await Orchestrator(recipe, plugins=[Checkpointer(tmp_path)]).fit(source, max_steps=2)
    await Orchestrator(recipe).fit(source, resume_from=tmp_path)
    assert not messages(logs)


WIDE = {
    "Arrays": lambda ids: Arrays(ids, batch_size=2),
    "Partitions": lambda ids: Partitions(
        [0, 2], load=lambda n: (ids[n : n + 2], None), batch_size=2
    ),
    "DataLoader": lambda ids: DataLoader(TensorDataset(torch.from_numpy(ids)), 2),
}


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
@pytest.mark.parametrize("kind", WIDE)
async def test_unsigned_token_ids_train(kind, dtype):
    ids = np.array([1, 2, 40_000, 65_535], dtype)
    assert await rows_trained(WIDE[kind](ids)) == {1: ids.tolist()}


def test_unsigned_counts_may_be_sparse_in_some_parts():
    counts = np.array([[0, 40_000], [3, 0]], np.uint16)
    parts = [scipy.sparse.csr_matrix(counts), counts]
    ((features, _),) = Partitions(parts, load=lambda part: (part, None), batch_size=4)
    assert features.dtype == torch.uint16 and features.tolist() == counts.tolist() * 2


def five_and_an_error(error):
    yield from values(1, 2, 3, 4, 5)
    raise error


def load_five(error):
    def load(part):
        if part == 5:
            raise error
        return torch.tensor([part + 1.0]), None

    return Partitions(range(7), load=load, batch_size=1, window=1)


FAILING = {
    "plain": five_and_an_error,
    "async": lambda error: stream(five_and_an_error(error)),
    "windows": load_five,
}


@pytest.mark.parametrize(("replicas", "accumulate"), [(1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("kind", FAILING)
async def test_an_error_arrives_after_the_batches_before_it(kind, replicas, accumulate):
    error, recorder = Boom(), Recorder(PostUpdate, EpochEnded)
    orchestrator = Orchestrator(RECIPE, replicas=replicas, plugins=[GradientAveraging(), recorder])
    with pytest.raises(Boom) as caught:
        await orchestrator.fit(FAILING[kind](error), accumulate=accumulate)
    assert caught.value is error and "the training source" in notes(caught)
    assert sum(event.weight for event in recorder.events) == 5


async def test_the_error_of_an_isolated_runs_stream_comes_in_its_turn_too():
    error, model = Boom(), scalar_recipe().model()
    with pytest.raises(Boom) as caught:
        await Orchestrator(scalar_recipe(model=model), isolation="process").fit(
            FAILING["async"](error)
        )
    assert caught.value is error and model.w.item() == -15


async def test_an_error_that_a_stopped_run_never_came_to_is_only_logged(logs):
    failed, gate = asyncio.Event(), Gate(PostUpdate, step=1)

    async def then():
        failed.set()
        raise Boom

    orchestrator = Orchestrator(scalar_recipe(), plugins=[gate])
    async with orchestrator.open_run(stream(values(1, 2), then)) as run:
        await asyncio.gather(gate.reached(), failed.wait())
        run.stop()
        gate.open()
        assert (await run.wait()).unconsumed == values(2)
    assert messages(logs) == [
        "the training source failed, and the run ended before it came to that batch"
    ]


class Slotted:
    __slots__ = ("fields",)

    def __init__(self, buffer):
        self.fields = {"x": torch.from_numpy(buffer)}


async def test_a_batch_of_the_users_own_class_may_reuse_its_buffer():
    recipe = scalar_recipe(loss=lambda model, batch: mean_loss(model, batch.fields["x"]))
    result = await Orchestrator(recipe).fit(reusing(Slotted), accumulate=8)
    assert result.model.w.item() == -3.5


async def test_a_live_object_in_a_batch_stays_itself():
    class Replay:
        def __init__(self):
            self.priorities = torch.zeros(3)

        def __iter__(self):
            with torch.inference_mode():
                yield from ((batch, index, self) for index, batch in enumerate(batches))

    def loss(model, batch):
        x, index, buffer = batch
        buffer.priorities[index] = x.item()
        return mean_loss(model, x)

    batches, replay = values(1, 2, 3), Replay()
    await Orchestrator(scalar_recipe(loss=loss)).fit(replay)
    assert replay.priorities.tolist() == [1, 2, 3]


async def test_a_dataset_may_raise_anything_when_it_is_asked_for_a_name_or_its_state():
    class Strict(Noisy):
        def __getattr__(self, name):
            raise AttributeError(name) if name.startswith("__") else KeyError(name)

        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    assert len((await rows_trained(DataLoader(Strict(), 2)))[1]) == 8
