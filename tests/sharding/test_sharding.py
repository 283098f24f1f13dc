"""Sharding, against one process that trains on all the rows at once."""

import asyncio
import signal
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Boom, assert_same
from nets import Block, Net, final, gathered, job, joined, recipe, rows, sharding, trained
from schedulefree import SGDScheduleFree
from torch import nn
from torch.utils.checkpoint import checkpoint

from asynctrain import (
    Arrays,
    Batch,
    GradientsReady,
    Loss,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    Rollouts,
    StateError,
    Validation,
    WorkerError,
    hook,
    load_checkpoint,
)
from asynctrain.testing import Recorder
from asynctrain_plugins import (
    Checkpointer,
    GradientAveraging,
    ParameterAveraging,
    Sharding,
    WeightAverage,
)

SIZES = [[3, 1, 4, 2, 5], [2, 6, 1], []]


def share(rank):
    return [rows(size, seed=10 * rank + index) for index, size in enumerate(SIZES[rank])]


def rounds(size, accumulate=1):
    shares = [share(rank) for rank in range(size)]
    starts = range(0, len(shares[0]), accumulate)
    return [joined([b for each in shares for b in each[n : n + accumulate]]) for n in starts]


def alone(given, train, *plugins, **options):
    return trained(given, train, *plugins, distributed=False, **options)


async def compare(children, given, size=2, accumulate=1, plugins=list, tolerance=1e-9):
    async def rank(parent):
        return await trained(given, share(parent.rank), *plugins(), accumulate=accumulate, epochs=2)

    ranks = children.start_job(rank, size=size)
    expected = await alone(given, rounds(size, accumulate), *plugins(), epochs=2)
    for child in ranks:
        got = await child.says()
        assert_same(got["weights"], expected["weights"], tolerance)
        assert_same(got["state"], expected["state"], tolerance)
        assert (got["steps"], got["samples"]) == (expected["steps"], expected["samples"])


@pytest.mark.parametrize(("size", "accumulate"), [(2, 1), (3, 2)])
@pytest.mark.sampled(2)
async def test_uneven_shares_equal_one_large_batch(children, size, accumulate):
    await compare(children, recipe(clip_norm=0.1), size, accumulate)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Recomputed(Net):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


class Experts(Block):
    """Which of its weights a batch reaches depends on the batch, and one is never reached."""

    def __init__(self, dropout):
        super().__init__()
        self.rare, self.unused = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        chosen = x[:, :1] > 0.6
        return super().forward(x + self.rare(x) * chosen if chosen.any() else x)


def hooked():
    model = Net()
    for layer in (model.stem, model.blocks[1].up):
        layer.weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) % 2)[:, None])
    return model


def penalized(model, batch):
    """It uses weights outside the model's own forward."""
    features = model.blocks(model.stem(batch[0]))
    return F.cross_entropy(features @ model.head.weight.T, batch[1]) + model.stem.bias.norm()


def with_a_target():
    return nn.ModuleDict({"online": Net(), "target": Net().requires_grad_(False), "other": Net()})


def two_optimizers(update):
    model = update.model

    def distance(model, batch):
        return (model.online(batch[0]) - model.target(batch[0]) - model.other(batch[0])).square()

    with torch.no_grad():  # Each rank calls the model as often as it has rows.
        for row in update.batches[0][0]:
            model.target(row[None])
    update.backward(lambda m, b: distance(m, b).mean(), "online")
    update.backward(lambda m, b: F.cross_entropy(m.online(b[0]), b[1]), "online")
    if update.apply("online").loss > 0 and update.step % 2:
        update.minimize(lambda m, b: distance(m, b).mean(), "other")
    with torch.no_grad():
        for slow, fast in zip(model.target.parameters(), model.online.parameters(), strict=True):
            slow.lerp_(fast, 0.1)


def adam_of(part):
    return lambda model: torch.optim.Adam(model[part].parameters(), 0.01)


RECIPES = {
    "checkpointing within a block": recipe(model=lambda: Net(block=Checkpointed)),
    "checkpointing around a block": recipe(model=Recomputed),
    "experts": recipe(model=lambda: Net(block=Experts)),
    "gradient hooks": recipe(model=hooked),
    "a penalty": recipe(loss=penalized),
    "an update function": recipe(
        model=with_a_target,
        optimizer={"online": adam_of("online"), "other": adam_of("other")},
        update=two_optimizers,
        clip_norm=0.5,
    ),
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(3)
async def test_models_that_do_more(children, name):
    await compare(children, RECIPES[name], accumulate=2)


async def test_a_weight_average_works_on_shards(children):
    await compare(children, recipe(), plugins=lambda: [WeightAverage(0.5)])


@pytest.mark.parametrize("way", ["average", "schedule-free"])
def test_the_shown_weights_are_scored_and_saved(children, way, tmp_path):
    async def rank(parent):
        def fit(*more, **options):
            plugins = [WeightAverage(0.5), *more] if way == "average" else more
            held_out = Validation(share(parent.rank), every=2)
            return job(given, *plugins).fit(share(parent.rank), held_out, **options)

        whole, first = await fit(), await fit(Checkpointer(tmp_path), max_steps=2)
        assert whole.history[0].metrics == first.metrics
        assert (await fit(resume_from=tmp_path)).metrics == whole.metrics
        return first.metrics

    async def scores_of_the_saved(parent):
        await asyncio.to_thread(load_checkpoint, tmp_path, model := given.model())
        return await Orchestrator(given).evaluate([*share(0), *share(1)], model=model)

    free = {"optimizer": lambda model: SGDScheduleFree(model.parameters(), 0.1, foreach=False)}
    given = recipe(**free if way == "schedule-free" else {})
    assert children.job(rank)[0] == pytest.approx(children.start(scores_of_the_saved).recv())


class Viewing(Block):
    def forward(self, x):
        return super().forward(x)[None][0]


def in_place(model, batch):
    return model.head(model.blocks[0](model.stem(batch[0])).relu_()).square().mean()


async def test_a_blocks_output_may_be_a_view_that_is_changed_in_place(children):
    await compare(children, recipe(model=lambda: Net(block=Viewing), loss=in_place))


class Boxing(Block):
    def forward(self, x):
        return SimpleNamespace(value=super().forward(x))


def of_mixed_dtypes():
    (model := Net()).blocks[1].up.float()
    return model


async def test_a_batch_whose_labels_are_all_masked_counts_for_nothing(children):
    def masked(rank):
        mask = lambda y, index: torch.full_like(y, index != 1 and (rank or index != 2))  # noqa: E731
        return [Batch(x, y, None, mask(y, index)) for index, (x, y) in enumerate(share(rank))]

    def rank(parent):
        return trained(recipe(), masked(parent.rank))

    first, second = share(0), share(1)
    counted = [joined([first[0], second[0]]), second[2], *first[3:]]
    expected = await alone(recipe(), counted)
    for child in children.start_job(rank):
        assert_same((await child.says())["weights"], expected["weights"], 1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sampled(2)
async def test_autocast(children, dtype):
    given = recipe(
        model=lambda: Net().float(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
        loss=lambda model, batch: F.cross_entropy(model(batch[0].float()), batch[1]) / 10,
        autocast=dtype,
    )

    async def rank(parent):
        sharded = await trained(given, share(parent.rank), epochs=2)
        whole = await trained(given, share(parent.rank), epochs=2, sync=GradientAveraging)
        return sharded["weights"], whole["weights"]

    for sharded, whole in await asyncio.to_thread(children.job, rank):
        assert_same(sharded, whole, 1e-2)
        assert (sharded["head.weight"] - seeded(given.model).head.weight).abs().max() > 5e-2


def seeded(make):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make()


def test_a_nan_in_one_ranks_shard_skips_the_update_everywhere(children):
    async def rank(parent):
        @hook(GradientsReady)
        def spoil(event, ctx):
            if event.step == 2 and parent.rank:
                ctx.model.stem.bias.grad.to_local()[0] = torch.nan

        recorder = Recorder(PostUpdate)
        got = await trained(recipe(), share(parent.rank), spoil, recorder)
        assert all(value.isfinite().all() for value in got["weights"].values())
        return [event.step for event in recorder.events if event.skipped]

    assert children.job(rank) == [[2], [2]]


def test_buffers_stay_equal_and_a_stand_in_leaves_no_trace_in_them(children):
    def make():
        return nn.Sequential(nn.BatchNorm1d(4, momentum=1.0).double(), Net())

    async def rank(parent):
        batches = [rows(4, seed) for seed in range(2 - parent.rank)]
        return (await trained(recipe(model=make), batches))["weights"]

    first, second = children.job(rank)
    assert_same(first, second)
    assert_same(first["0.running_mean"], rows(4, 1)[0].mean(0), 1e-12)
    assert first["0.num_batches_tracked"] == 2


async def test_validation_on_uneven_shares_changes_nothing_and_keeps_the_best(children, tmp_path):
    held_out = Arrays(*rows(11, 5), batch_size=3)

    def longest(model, batches):
        return {"sum": sum(float(model(row[None]).sum()) for x, _ in batches for row in x)}

    async def rank(parent):
        kept, given = {}, recipe(model=lambda: Net(0.2))
        orchestrator = job(given, Checkpointer(tmp_path, best="loss"), final(kept))
        result = await orchestrator.fit(share(parent.rank), Validation(held_out, every=2))
        unscored = await trained(given, share(parent.rank))
        assert_same(kept["weights"], unscored["weights"])
        assert await orchestrator.evaluate(held_out, model=result.model) == result.metrics
        custom = await orchestrator.evaluate(
            Validation(held_out, score=longest), model=result.model
        )
        with pytest.raises(StateError, match="load_checkpoint"):
            result.model(rows(1)[0])
        return result.history, custom, kept["weights"]

    (history, custom, last), *others = await asyncio.to_thread(children.job, rank, size=3)
    assert all(other[:2] == (history, custom) for other in others)
    best, model = min(history, key=lambda event: event.metrics["loss"]), Net().eval()
    await asyncio.to_thread(load_checkpoint, tmp_path / f"best-{best.step:08d}", model)
    x, y = rows(11, 5)
    assert F.cross_entropy(model(x), y).item() == pytest.approx(best.metrics["loss"], abs=1e-12)
    model.load_state_dict(last)
    assert model(x).sum().item() == pytest.approx(custom["sum"], abs=1e-9)


def on_meta():
    with torch.device("meta"):
        model = Net()
        model.embedding = nn.Embedding(5, 4, padding_idx=3).double()
        model.register_buffer("places", torch.arange(3), persistent=False)
        model.twin = nn.Linear(4, 5).double()
    model.twin.weight = model.embedding.weight
    return model


def initialize(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters") and module is not model.twin:
            module.reset_parameters()
    nn.init.orthogonal_(model.blocks[0].up.weight)
    model.blocks[2].load_state_dict(model.blocks[0].state_dict())
    model.stem.weight.data[5].mul_(3)
    model.twin.bias.data = torch.ones(5).double()
    model.places.copy_(torch.arange(3))


def test_a_model_on_the_meta_device_gets_the_values_that_a_plain_one_would(children, tmp_path):
    def plain():
        model = on_meta().to_empty(device="cpu")
        model.twin.weight = model.embedding.weight
        with torch.no_grad():
            initialize(model)
        return model

    def resident(model):
        with torch._C.DisableTorchFunction():
            return sum(bool(p.untyped_storage().nbytes()) for p in model.parameters())

    async def start(make, how, seed=0):
        kept = {}
        orchestrator = job(
            recipe(model=make), final(kept), sync=lambda: sharding(initialize=how), seed=seed
        )
        async with orchestrator.open_run([rows(2)], paused=True) as run:
            path = await run.save(tmp_path)
        return kept["weights"], path

    async def rank(parent):
        whole = []
        got, path = await start(on_meta, lambda m: (initialize(m), whole.append(resident(m))))
        assert whole[0] <= 2

        def with_its_buffer():
            (model := on_meta()).places = torch.arange(3)
            return model

        assert_same((await start(with_its_buffer, path, seed=1))[0], got)
        with pytest.raises(ValueError, match=r"places came from the meta device.*on the CPU"):
            await start(on_meta, path)
        unseeded = (await start(on_meta, initialize, seed=None))[0]["blocks.0.up.weight"]
        assert_same(unseeded @ unseeded.T, torch.eye(5).double(), 1e-9)
        return got

    for got in children.job(rank, size=3):
        assert_same(got, seeded(plain))


class Greedy(Plugin):
    first_rank_only = needs_whole_weights = True


def tied():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    return model


def with_a_scalar():
    model = Net()
    model.scale = nn.Parameter(torch.ones(()))
    return model


def with_a_stray(model):
    return torch.optim.SGD([*model.parameters(), torch.ones(3, requires_grad=True)])


def skipping(model, batch):
    x = model.stem(batch[0])
    return model.head(model.blocks[len(x) % 2](x)).mean()


def penalizing_gradients(model, batch):
    (gradient,) = torch.autograd.grad(model(x := batch[0].clone().requires_grad_()).sum(), x)
    return gradient.norm()


def penalizing_weights(model, batch):
    return model(batch[0]).mean() + model.blocks[0].up.weight.full_tensor().square().sum()


async def play(policy):
    return rows(2)


def test_what_cannot_work_is_refused_by_name_on_every_rank(children):
    def fit(*plugins, train=None, sync=sharding, replicas=1, **changes):
        return lambda own: job(recipe(**changes), *plugins, sync=sync, replicas=replicas).fit(
            train or own
        )

    cases = {
        "matches no module.*Block, Dropout": fit(sync=lambda: Sharding(blocks=nn.LSTM)),
        "Greedy needs whole weights": fit(Greedy()),
        "Sharding and ParameterAveraging": fit(ParameterAveraging()),
        "blocks.2.up.weight .* tied to blocks.0.up.weight": fit(model=tied),
        "the block blocks.1 .* in torch.float32": fit(model=of_mixed_dtypes),
        "the block blocks.0 .* returns a SimpleNamespace": fit(model=lambda: Net(block=Boxing)),
        "scale .* no dimension": fit(model=with_a_scalar),
        r"shape \[3\]": fit(optimizer=with_a_stray),
        "LBFGS": fit(optimizer=lambda model: torch.optim.LBFGS(model.parameters())),
        "compile=": fit(compile=True),
        "Leave out replicas=": fit(replicas=2),
        "Rollouts": fit(train=Rollouts(play, workers=1)),
        "stem.weight.* meta device.*initialize=": fit(model=on_meta),
        "stem.bias.* got no values": fit(
            model=on_meta, sync=lambda: sharding(initialize=lambda m: m.stem.weight.zero_())
        ),
        "rank 0 is entering blocks.1, and rank 1 is entering blocks.0": fit(loss=skipping),
        "weight_decay": fit(loss=penalizing_weights),
        "torch.autograd.grad": fit(loss=penalizing_gradients),
        "can be called only by the loss": fit(hook(PreUpdate)(lambda e, c: c.model(rows(1)[0]))),
    }

    async def rank(parent):
        for fault, attempt in cases.items():
            with pytest.raises((TypeError, ValueError, StateError), match=fault):
                await attempt(share(parent.rank))

    children.job(rank)


def test_one_rank_can_pause_and_stop_all_and_its_predictions_are_refused(children):
    async def rank(parent):
        async with job().open_run([rows(2)], max_steps=10**9) as run:
            if parent.rank:
                await run.wait_for_step(2)
                for look in (run.snapshot, lambda: run.predict(rows(1)[0])):
                    with pytest.raises(StateError, match="no process has the whole model"):
                        await look()
                await run.pause()
                paused_at = run.step
                await run.resume()
                await run.wait_for_step(paused_at + 1)
                run.stop("enough")
            result = await run.wait()
        return result.steps, result.message

    first, second = children.job(rank)
    assert first == second and first[1] == "enough"


def test_a_stop_in_the_middle_of_a_validation_reaches_all(children):
    async def rank(parent):
        def loss(model, batch):
            if parent.rank:
                run.stop()
            return model(batch[0]).mean()

        orchestrator = job(recipe(validation_loss=loss))
        async with orchestrator.open_run([rows(2)], [rows(1)] * 9, epochs=2) as run:
            result = await run.wait()
        return result.reason, result.steps, result.history

    assert children.job(rank) == [("stopped", 1, [])] * 2


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failure_on_one_rank_is_named_on_the_others(children, where):
    def fail(*args):
        raise Boom(where)

    async def rank(parent):
        def make():
            block = (model := Net()).blocks[1]
            if parent.rank and where == "forward":
                block.register_forward_hook(fail)
            elif parent.rank:
                block.up.weight.register_hook(fail)
            return model

        kind = Boom if parent.rank else WorkerError
        with pytest.raises(kind, match=where):
            await job(recipe(model=make)).fit([rows(2)])

    children.job(rank)


@pytest.mark.parametrize("how", ["failed", "was killed"])
@pytest.mark.parametrize("where", ["a hook", "an async hook", "the loss"])
@pytest.mark.sampled(4)
def test_a_rank_that_waits_in_torchs_own_group_is_told_what_became_of_its_peer(
    children, where, how
):
    async def rank(parent):
        def meet(*args):
            if not parent.rank:
                torch.distributed.all_reduce(torch.ones(1))
            elif how == "failed":
                raise Boom
            else:
                signal.raise_signal(signal.SIGKILL)

        async def meet_on_a_thread(event, ctx):
            await asyncio.to_thread(meet)

        hooks = {"a hook": lambda event, ctx: meet(), "an async hook": meet_on_a_thread}
        plugins = [hook(PostUpdate)(hooks[where])] if where in hooks else []
        with pytest.raises(Boom if parent.rank else WorkerError) as caught:
            await job(None if plugins else recipe(loss=meet), *plugins).fit([rows(2)])
        return str(caught.value), caught.value.__notes__

    message, notes = children.start_job(rank)[0].recv()
    assert ("rank 1 failed: Boom" if how == "failed" else "another one was killed") in message
    assert "replica 0" in notes[0]


@pytest.mark.parametrize("inside", ["ours", "torch's"])
def test_a_rank_is_not_held_by_a_frozen_peer(children, inside):
    async def rank(parent):
        @hook(PostUpdate)
        def meet(event, ctx):
            if parent.rank:
                parent.send("here")
                parent.recv()
            elif inside == "torch's":
                gathered(ctx.model)

        task = asyncio.create_task(job(None, meet, grace=0.02).fit([rows(2)] * 2))
        await parent.says() if not parent.rank else await task
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=0.05)
        parent.send(task.cancelled())

    first, second = children.start_job(rank)
    second.recv()
    second.signal(signal.SIGSTOP)
    first.send("cancel")
    assert first.recv()


def lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=13, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config).double()
    model.activation_checkpointing_enable()
    return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj"])).double()


def next_token(model, ids):
    logits = model(ids, use_cache=False).logits[:, :-1]
    return Loss(F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), ids[:, 1:].numel())


@pytest.mark.slow
async def test_lora_on_a_llama_saves_only_its_adapters(children, tmp_path):
    ids = torch.randint(13, (10, 5), generator=torch.Generator().manual_seed(0))
    given = recipe(model=lora, loss=next_token)

    def layers():
        return Sharding(blocks=lambda module: type(module).__name__ == "LlamaDecoderLayer")

    async def rank(parent):
        saver, train = Checkpointer(tmp_path, weights="trainable"), Arrays(ids, batch_size=2)
        for epochs in (1, 2):
            got = await trained(
                given, train, saver, sync=layers, epochs=epochs, resume_from=tmp_path
            )
        return got["weights"]

    ranks = children.start_job(rank)
    await asyncio.to_thread(lora)  # Its imports would block the loop.
    expected = await alone(given, list(ids.split(4)), sync=layers, epochs=2)
    for child in ranks:
        assert_same(await child.says(), expected["weights"], 1e-7)  # Its norms are in float32.
    model = seeded(lora)
    await asyncio.to_thread(load_checkpoint, tmp_path, model)
    assert_same(model, expected["weights"], 1e-7)
    assert "embed_tokens" not in (tmp_path / "step-00000006/shards.json").read_text()
