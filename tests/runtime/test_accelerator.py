"""The device code, on a simulated accelerator. Each test runs in a child, which installs it."""

import asyncio
import functools

import pytest
import simulated
import torch
import torch.nn.functional as F
from helpers import assert_same, server, stop_at, stream
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from asynctrain import (
    Arrays,
    Batch,
    EpochEnded,
    GradientsReady,
    Inbox,
    NonFiniteError,
    Orchestrator,
    PostUpdate,
    Rollouts,
    Trainer,
    Validation,
    WorkerError,
    hook,
    load_checkpoint,
    supervised,
)
from asynctrain.checkpoints import encoding
from asynctrain.distributed import coordinator
from asynctrain.runtime import devices, randomness
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain.training import compiling, optimizers, reports
from asynctrain_plugins import (
    Checkpointer,
    GradientAveraging,
    ParameterAveraging,
    TopK,
    WeightAverage,
)
from asynctrain_plugins.averaging.reducer import BucketReducer


def on_the_device(streams=False):
    def decorate(test):
        async def in_the_child(parent, *args):
            simulated.install(streams)
            await test(*args)

        def with_a_case(children, tmp_path, case):
            children.start(in_the_child, case, tmp_path).recv()

        def plain(children, tmp_path):
            children.start(in_the_child, tmp_path).recv()

        return with_a_case if test.__code__.co_argcount == 2 else plain

    return decorate


def on_the_cpu(model):
    assert all(value.device.type == "sim" for value in model.state_dict().values())
    return {name: value.cpu() for name, value in model.state_dict().items()}


async def on_both(recipe, train, validation=None, plugins=list, replicas=1, **options):
    """Fit on the device and on the CPU, and check that the results agree."""
    there, here = [
        await Orchestrator(recipe, device=device, seed=0, replicas=replicas, plugins=plugins()).fit(
            train() if callable(train) else train, validation, **options
        )
        for device in ("sim", "cpu")
    ]
    assert_same(on_the_cpu(there.model), here.model, 1e-6)
    assert there.metrics == pytest.approx(here.metrics, abs=1e-6)
    assert [event.step for event in there.history] == [event.step for event in here.history]
    return there


@on_the_device()
async def test_it_refuses_mixed_devices_and_counts_reads(folder):
    there = torch.ones(2, device="sim")
    with pytest.raises(RuntimeError, match="expected one device"):
        there + torch.ones(2)
    assert (there.sum().item(), there.tolist(), simulated.syncs.total()) == (2, [1, 1], 2)
    for name in ("sim:1", "cuda", "mps", "xpu"):
        with pytest.raises(ValueError, match=f'"{name}.* is not on this machine'):
            await Orchestrator(tiny_recipe(), device=name).fit(tiny_data())
    assert next((await Orchestrator(tiny_recipe()).fit(tiny_data())).model.parameters()).is_cpu


@pytest.mark.parametrize("streams", [False, True])
def test_training_and_validation_from_each_source(children, streams):
    async def child(parent):
        simulated.install(streams)
        x, y = tiny_data(1, batch_size=40)[0]
        masked = Arrays(Batch(x, y, None, y != 1), batch_size=8, shuffle=True)
        sources = [
            tiny_data(),
            masked,
            DataLoader(TensorDataset(x, y), 8),
            lambda: stream(tiny_data()),
        ]
        for background, train in enumerate(sources):
            held_out = Validation(tiny_data(2, seed=1), every=2, background=background % 2 == 0)
            await on_both(tiny_recipe(clip_norm=0.1), train, held_out, accumulate=2)

    children.start(child).recv()


SYNCS = {
    "gradients": lambda: [GradientAveraging(), WeightAverage(0.5)],
    "parameters": lambda: [ParameterAveraging(every=2, optimizer_state=True)],
    "a server": lambda: [server(2)],
    "a server with compression": lambda: [server(2, TopK(0.5))],
}


@pytest.mark.parametrize("case", SYNCS)
@on_the_device(streams=True)
async def test_replicas_under_each_sync_plugin(case, folder):
    await on_both(tiny_recipe(), tiny_data(7), tiny_data(1), SYNCS[case], replicas=2, epochs=2)


def test_a_job(children):
    async def rank(parent):
        simulated.install()
        results = [
            await Orchestrator(
                tiny_recipe(),
                device=device,
                seed=0,
                distributed=True,
                plugins=[GradientAveraging()],
            ).fit(tiny_data(3 + parent.rank, seed=parent.rank), tiny_data(1))
            for device in ("sim", "cpu")
        ]
        assert_same(on_the_cpu(results[0].model), results[1].model, 1e-6)

    children.job(rank)


def halves(update):
    update.state["calls"] = update.state.get("calls", torch.zeros(())) + 1
    loss = tiny_recipe().loss
    update.minimize(loss, "first")
    if update.minimize(loss, "rest").loss > 0:
        update.record(size=update.model[0].weight.norm())


def halves_recipe():
    by_name = {
        "first": lambda model: torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.5),
        "rest": lambda model: torch.optim.Adam(model[1:].parameters(), 0.01),
    }
    return tiny_recipe(optimizer=by_name, update=halves, clip_norm=1.0)


@on_the_device()
async def test_an_update_function(folder):
    await on_both(halves_recipe(), tiny_data(5), plugins=lambda: [GradientAveraging()], replicas=2)


@on_the_device()
async def test_a_checkpoint_goes_from_one_device_to_the_other(folder):
    whole = await Orchestrator(halves_recipe(), seed=0).fit(tiny_data())
    for device, stop in (("sim", 2), ("cpu", 4), ("sim", None)):
        plugins = [Checkpointer(folder, best="loss"), stop_at(stop)]
        orchestrator = Orchestrator(halves_recipe(), device=device, seed=0, plugins=plugins)
        resumed = await orchestrator.fit(tiny_data(), tiny_data(1), resume_from=folder)
    assert_same(on_the_cpu(resumed.model), whole.model, 1e-6)
    await asyncio.to_thread(load_checkpoint, folder, model := tiny_recipe().model().to("sim"))
    assert_same(on_the_cpu(model), whole.model, 1e-6)


@on_the_device()
async def test_calls_predictors_inboxes_edits_and_rollouts(folder):
    (x, y), inbox = tiny_data(1)[0], Inbox(batch_size=8)
    async with Orchestrator(tiny_recipe(), device="sim").open_run(inbox) as run:
        saved = await run.save(folder)
        tickets = [await inbox.put(row) for row in zip(x.index_fill(0, y[:1], torch.nan), y)]  # noqa: B905
        outcomes = await asyncio.gather(*(t.trained() for t in tickets), return_exceptions=True)
        assert sum(isinstance(each, Exception) for each in outcomes) == 1
        whole, predictor = (await run.predict(x)).output, run.predictor(max_lag=0)
        rows = await asyncio.gather(*map(predictor, x.split(1)))
        assert_same(torch.cat([row.output for row in rows]).cpu(), whole.cpu(), 1e-6)
        await run.edit(lambda ctx: ctx.model[4].bias.detach().zero_())
        assert not (await run.call(lambda model: model[4].bias.any().item())).output
        await run.restore(saved)
        assert (await run.snapshot()).model[4].bias.any()

    async def play(policy):
        return x, (await policy.predict(x)).output.argmax(1)

    result = await on_both(
        tiny_recipe(), lambda: Rollouts(play, workers=1, max_staleness=0), max_steps=3
    )
    orchestrator = Orchestrator(tiny_recipe(), device="sim")
    (output,) = [each async for each in orchestrator.predict([(x, y)], model=result.model)]
    assert_same(output.cpu(), result.model.eval()(x.to("sim")).detach().cpu())


@pytest.mark.parametrize("case", ["supervised", "a closure", "a module"])
@on_the_device()
async def test_a_criterion_and_a_metric_go_to_the_device_and_back(case, folder):
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(3))

        def forward(self, first, second):
            if isinstance(first, nn.Module):
                return F.cross_entropy(first(second[0]) * self.scale, second[1])
            return (first * self.scale).mean()

    f1 = MulticlassF1Score(3, validate_args=False)
    losses = {
        "supervised": supervised(criterion, metrics={"f1": f1, "scaled": Scaled()}),
        "a closure": lambda model, batch: criterion(model(batch[0]), batch[1]),
        "a module": Scaled(),
    }
    recipe = tiny_recipe(loss=losses[case])
    result = await on_both(recipe, tiny_data(2), tiny_data(1))
    for device in ("sim", "cpu"):
        scores = await Orchestrator(recipe, device=device).evaluate(
            tiny_data(1), model=result.model
        )
        assert scores == pytest.approx(result.metrics, abs=1e-6)


@pytest.mark.parametrize("streams", [False, True])
def test_an_update_has_one_sync(children, streams):
    async def count(steps, **changes):
        record = hook(GradientsReady)(lambda e, ctx: ctx.record(size=ctx.model[0].weight.norm()))
        recorder, recipe = Recorder(PostUpdate), tiny_recipe(clip_norm=1.0, **changes)
        simulated.syncs.clear()
        orchestrator = Orchestrator(recipe, device="sim", seed=0, plugins=[record, recorder])
        await orchestrator.fit(tiny_data(2 * steps), accumulate=2, prefetch=999)
        assert all(e.loss and e.grad_norm and e.metrics["size"] for e in recorder.events)
        return simulated.syncs.total()

    async def child(parent):
        simulated.install(streams)
        reports._GROUP_SECONDS = 1000
        assert await count(20) == 20
        assert await count(20, skip_nonfinite=False) < 10

    children.start(child).recv()


@on_the_device()
async def test_a_nan_is_skipped(folder):
    async with Trainer(tiny_recipe(), device="sim") as trainer:
        x, y = tiny_data(1)[0]
        assert [(await trainer.feed((x * n, y))).skipped for n in (1, torch.nan)] == [False, True]
        assert all(each.isfinite().all() for each in on_the_cpu(await trainer.get_model()).values())


@on_the_device(streams=True)
async def test_each_worker_has_streams_of_its_own_and_later_runs_reuse_them(folder):
    seen = []
    look = hook(PostUpdate)(lambda event, ctx: seen.append(torch.sim.current_stream()))
    for _ in range(4):
        plugins = [GradientAveraging(), look]
        await Orchestrator(tiny_recipe(), device="sim", replicas=2, plugins=plugins).fit(
            tiny_data(2), tiny_data(1)
        )
        assert seen[-1] is not seen[-2] and all(each.waited["event"] for each in seen)
    assert len(simulated.Stream.made) == 1 + 2 * 3


@on_the_device(streams=True)
async def test_an_expanded_tensor_or_a_slice_is_pinned_at_its_own_size(folder):
    pinned, empty_like = [], torch.empty_like

    def pretend(tensor, pin_memory):
        pinned.append((room := empty_like(tensor)).untyped_storage().nbytes())
        return room

    device, table = devices.open_device("sim"), torch.randn(8, 1000)
    device._can_pin, torch.empty_like = True, pretend
    batch = (torch.ones(1).expand(8, 2), table[:, :2])
    assert_same([each.cpu() for each in device.receive(device.stage(batch))], list(batch))
    assert pinned == [64, 64]


@on_the_device()
async def test_a_lone_seeded_run_leaves_its_state_in_the_devices_generator(folder):
    class Counting(torch.Generator):
        sets = 0

        def set_state(self, state):
            Counting.sets += 1
            return super().set_state(state)

    def loss(model, batch):
        draws.append(torch.rand((), generator=generator).item())
        return tiny_recipe().loss(model, batch)

    async def fit(*plugins, **options):
        orchestrator = Orchestrator(tiny_recipe(loss=loss), device="sim", seed=0, plugins=plugins)
        await orchestrator.fit(tiny_data(), **options)

    generator, draws, seeded = Counting(), [], torch.Generator().manual_seed(0)
    torch.sim.default_generators, before = [generator], generator.get_state()
    randomness.new_generator = lambda device: torch.Generator()
    expected = [torch.rand((), generator=seeded).item() for _ in range(8)]
    await fit()
    assert (draws, Counting.sets) == (expected, 2) and generator.get_state().equal(before)
    draws.clear()
    await fit(Checkpointer(folder), stop_at(3))
    await fit(resume_from=folder)
    assert draws == expected
    draws.clear()
    await asyncio.gather(fit(), fit())
    assert sorted(draws) == sorted(2 * expected) and generator.get_state().equal(before)


@on_the_device()
async def test_replicas_whose_graphs_share_memory_keep_their_own_gradients(folder):
    """As CUDA graphs do, this leaves the gradients of every copy of the model in one place."""
    pool = {}

    def into_the_pool(name, parameter):
        parameter.grad = pool.setdefault(name, parameter.grad).copy_(parameter.grad)

    def compile_it(self, model, mode, device):
        self._model, self._shapes, self._replays, self._device = model, set(), True, device
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(functools.partial(into_the_pool, name))

    compiling.Compiled.__init__, torch.compiler.cudagraph_mark_step_begin = compile_it, bool
    results = [
        await Orchestrator(
            tiny_recipe(compile=mode),
            device="sim",
            seed=0,
            replicas=2,
            plugins=[GradientAveraging()],
        ).fit(tiny_data())
        for mode in ("reduce-overhead", False)
    ]
    assert_same(*(on_the_cpu(result.model) for result in results))


@on_the_device(streams=True)
async def test_a_bad_index_fails_only_its_ticket_or_call(folder):
    def model():
        return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))

    def there(*numbers):
        return torch.tensor(numbers).to("sim")

    calls = [
        lambda m: m[0].weight[there(-6)],
        lambda m: m[0].weight[None, ..., there(4)],
        lambda m: m[0].weight.gather(1, there(4)[None]),
        lambda m: torch.index_select(m[0].weight, dim=0, index=there(-1)),
        lambda m: F.one_hot(there(3), 3),
        lambda m: F.binary_cross_entropy(there(1.5), there(1.0)),
    ]
    inbox = Inbox(batch_size=5, max_wait=60)
    async with Orchestrator(tiny_recipe(model=model), device="sim").open_run(inbox) as run:
        tickets = map(inbox.put_nowait, [(1, 0), (5, 0), (2, 3), (3, -100), (4, 2)])
        asked = [*(each.trained() for each in tickets)]
        asked += map(run.predictor(), torch.tensor([[4], [7], [0]]))
        outcomes = await asyncio.gather(*asked, *map(run.call, calls), return_exceptions=True)
        assert (await run.call(lambda m: m[0].weight[there(-5, 4), there(-4, 3)])).output.ndim == 1
    failed = [n for n, each in enumerate(outcomes) if "out of bounds: it takes" in str(each)]
    assert failed == [1, 2, 6, *range(8, 14)] and outcomes[0] == 1 and not simulated.faults


@pytest.mark.parametrize("case", ["a batch", "a sample", "a call"])
@on_the_device(streams=True)
async def test_a_device_that_dies_ends_the_run_by_name_and_spares_its_checkpoint(case, folder):
    def unchecked(model):
        return torch.ops.aten.embedding(model[0].weight, torch.tensor([99]).to("sim"))

    def loss(model, batch):
        if is_fatal:
            unchecked(model)
        return tiny_recipe().loss(model, batch)

    async def feed():
        nonlocal is_fatal
        rows = [inbox.put_nowait(row) for row in zip(*tiny_data(1)[0], strict=True)]
        await (run.wait_for_step(1) if case == "a batch" else rows[0].trained())
        await run.save(folder)
        is_fatal = True
        if case == "a call":
            await run.call(unchecked)
        more.set()
        inbox.put_nowait(next(zip(*tiny_data(1)[0], strict=True)))

    async def batches():
        yield tiny_data(1)[0]
        await more.wait()
        yield tiny_data(1)[0]

    is_fatal, inbox, more = False, Inbox(batch_size=8), asyncio.Event()
    orchestrator = Orchestrator(
        tiny_recipe(loss=loss), device="sim", plugins=[Checkpointer(folder)]
    )
    run = await orchestrator.open_run(batches() if case == "a batch" else inbox)
    await asyncio.gather(feed(), return_exceptions=True)
    with pytest.raises(WorkerError, match="the device sim:0 has died"):
        await run.wait()
    await run.aclose()
    await asyncio.to_thread(load_checkpoint, folder, tiny_recipe().model())


@on_the_device(streams=True)
async def test_a_call_has_a_stream_of_its_own(folder):
    look = hook(PostUpdate)(lambda event, ctx: seen.append(torch.sim.current_stream()))
    seen, orchestrator = (
        [torch.sim.current_stream()],
        Orchestrator(tiny_recipe(), device="sim", plugins=[look]),
    )
    async with orchestrator.open_run(tiny_data(), epochs=10**6) as run:
        await run.wait_for_step(1)
        own = (await run.call(lambda model: torch.sim.current_stream())).output
    assert own not in seen and own.waited["host"] == 1


@on_the_device(streams=True)
async def test_a_pinned_batch_is_sent_as_it_is_and_a_checkpoint_waits_once(folder):
    pinned, empty_like = [], torch.empty_like

    def pretend(tensor, pin_memory, **options):
        pinned.append(pin_memory)
        return empty_like(tensor, **options)

    device, torch.empty_like = devices.open_device("sim"), pretend
    device._can_pin, torch.Tensor.is_pinned = True, lambda tensor: len(tensor) == 2
    device.stage([torch.ones(2), torch.ones(3)])
    assert pinned == [True]
    encoding.can_pin, waits = lambda where: where.type == "sim", torch.sim.current_stream().waited
    encoding.is_strided = lambda tensor: True  # A real device's tensors are no subclass.
    state = {"there": [torch.ones(1).to("sim")] * 3, "here": torch.ones(1)}
    assert encoding.StateCopier().freeze(state)["there"] == [1] * 3
    assert pinned[1:] == [True, True, True, False] and waits["host"] == 1


@pytest.mark.parametrize(("gpus", "backends"), [("aa", "gloo"), ("ab", "cpu:gloo,cuda:nccl")])
def test_the_default_group_has_nccl_only_if_no_gpu_is_shared(children, gpus, backends):
    async def rank(parent):
        def start(asked, init=torch.distributed.init_process_group, **options):
            seen.append(asked)
            coordinator.name_for_nccl = lambda device: None
            init("gloo", **options)

        seen, torch.distributed.init_process_group = [], start
        coordinator.name_for_nccl = lambda device: gpus[parent.rank]
        options = {"distributed": True, "plugins": [GradientAveraging()]}
        await Orchestrator(tiny_recipe(), **options).evaluate(tiny_data(2))
        return seen

    assert children.job(rank) == [[backends]] * 2


def test_gradients_are_not_summed_during_a_backward_pass_of_sync_batch_norm(children):
    async def rank(parent):
        def with_one():
            (model := nn.Linear(4, 3)).unused = nn.SyncBatchNorm(1)
            return model

        begin, begun = BucketReducer.begin, []
        BucketReducer.begin = lambda *args: (begun.append(model), begin(*args))[1]
        for model in (with_one, lambda: nn.Linear(4, 3)):
            options = {"distributed": True, "plugins": [GradientAveraging()]}
            await Orchestrator(tiny_recipe(model=model), **options).fit(tiny_data(2))
        return [each is with_one for each in begun]

    assert children.job(rank) == [[False, False]] * 2


FUSED = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True),
}


@pytest.mark.parametrize("case", FUSED)
@on_the_device(streams=True)
async def test_a_fused_optimizer_skips_on_the_device_as_the_host_would(case, folder):
    async def fit(where, data):
        simulated.syncs.clear()
        plugins = [recorder := Recorder(PostUpdate, EpochEnded), Checkpointer(folder / where)]
        orchestrator = Orchestrator(recipe, device="sim", seed=0, plugins=plugins)
        result = await orchestrator.fit(data, accumulate=2, prefetch=999)
        reads, state = simulated.syncs.total(), torch.load(next(folder.glob(f"{where}/*/state.pt")))
        return reads, on_the_cpu(result.model), repr(recorder.events), state["replicas"][0]

    data, recipe = tiny_data(200), tiny_recipe(optimizer=FUSED[case], clip_norm=1.0)
    for place in (0, 7, 8, 199):
        data[place] = (data[place][0] * torch.nan, data[place][1])
    reports._GROUP_SECONDS = 1000
    reads, weights, events, state = await fit("device", data)
    with pytest.raises(NonFiniteError):
        await fit("never", data[1:7] + data[7:8] * 120)
    optimizers.can_skip_by_itself = lambda optimizer: False
    hosts_reads, *expected, hosts_state = await fit("host", data)
    assert hosts_reads - reads > 90 and events == expected[1] and events.count("skipped=True") == 4
    assert_same(weights, expected[0])
    assert all(state[key] == hosts_state[key] for key in ("schedule", "nonfinite_series"))
