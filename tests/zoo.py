"""Models that do more than compute. Each takes rows of 4 features, and gives 3 scores."""

import functools
import threading
import types
import warnings
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from asynctrain import Recipe


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def plain(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))


class MergingLora(nn.Module):
    """In eval mode, the adapter is added into the frozen weight."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 4) / 2, requires_grad=False)
        self.a, self.b = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(width, 2) / 9)
        self.is_merged = False

    def train(self, mode=True):
        super().train(mode)
        if self.is_merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.b @ self.a).detach()
            self.is_merged = not mode
        return self

    def forward(self, x):
        base = F.linear(x, self.weight)
        return base if self.is_merged else base + x @ self.a.T @ self.b.T


def merging_lora(width=8):
    return nn.Sequential(MergingLora(width), nn.Tanh(), nn.Linear(width, 3))


def large_merging_lora():
    """Its frozen weight is large enough to be shared with its copies."""
    return merging_lora(17_000)


def numpy_base():
    model = merging_lora(17_000)
    weight = torch.from_numpy(np.array(model[0].weight.tolist(), np.float32))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return model


def wrapped_forward():
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x):
            return 2 * function(x)

        return wrapper

    model = with_batch_norm()
    model.forward = decorate(model.forward)
    return model


def wrapped_as_a_method():
    model = with_batch_norm()
    original = model.forward
    model.forward = types.MethodType(lambda self, x: original(x) + self[1].bias, model)
    return model


def wrapped_by_partial_and_torch():
    model = with_batch_norm()
    inner = torch.autocast("cpu", enabled=False)(model.forward)
    model.forward = functools.partial(
        lambda function, x, scale: scale * function(x), inner, scale=2
    )
    return model


def hooks_that_close_over_the_model():
    model = plain()
    last, bias, soft = model[2], model[0].bias, weakref.ref(model[0])
    model[0].register_forward_hook(lambda module, x, y: y + last.weight[0])
    model[2].register_forward_pre_hook(lambda module, x, bias=bias: x[0] * bias.cos())
    model[2].register_forward_hook(lambda module, x, y: y + soft().bias[:3])
    return model


_GLOBAL_HOOK = "model[0].register_forward_hook(lambda module, x, y: y + model[2].weight[0])"


def hook_that_reads_a_global():
    exec(_GLOBAL_HOOK, space := {"model": plain()})
    return space["model"]


def wrapper_with_a_counter():
    model, calls = plain(), 0
    forward = model.forward

    def warming_up(x):
        nonlocal calls
        calls += 1
        return forward(x) * (1 - 0.5**calls)

    model.forward = warming_up
    return model


class WritesInEvalMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls, self.sizes = plain(), 0, []
        self.noise = torch.Generator().manual_seed(3)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("last", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.mean.lerp_(x.mean(0), 0.1)
        shift, self.last = self.last, x.mean(0)
        noise = torch.rand(4, generator=self.noise)
        return self.layers(x - self.mean.clone() + shift + noise) / (self.calls + len(self.sizes))


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(4, 8), nn.Linear(8, 3)
        self.register_buffer("turn", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        return self.critic(self.generator(x).tanh())


def freezes_the_critic_in_turn(model, batch):
    if model.training:
        model.turn += 1
        model.critic.requires_grad_(bool(model.turn % 2))
    return cross_entropy(model, batch)


class MeanTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = plain(), plain().requires_grad_(False)

    def forward(self, x):
        return self.student(x) + self.teacher(x)


def move_the_teacher(model):
    for teacher, student in zip(
        model.teacher.parameters(), model.student.parameters(), strict=True
    ):
        teacher.data.lerp_(student.data, 0.25)


def triple_the_gradient(parameter):
    parameter.grad.mul_(3)


def gradient_hooks():
    model, mask = plain(), torch.arange(8).ge(4).float()
    model[0].weight.register_hook(lambda gradient: gradient * mask[:, None])
    model[2].bias.register_post_accumulate_grad_hook(triple_the_gradient)
    model[2].weight.scale = 0.5
    model[2].register_forward_hook(lambda module, x, y: y * module.weight.scale)
    return model


class KeepsItsDistribution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = plain()

    def forward(self, x):
        self.last = torch.distributions.Categorical(logits=self.layers(x))
        return self.last.logits


class KeepsAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 3)
        self.transposed = self.first.weight.T
        self.register_buffer("row", self.second.weight.data[0], persistent=False)

    def forward(self, x):
        return self.second(self.first(x).tanh() @ self.transposed + self.row)


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = plain()

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.rnn(x[:, :, None])[0][:, -1])


class ExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = plain(), {"rows": 0}

    def forward(self, x):
        self.seen["rows"] += len(x) * self.training
        return self.layers(x) * (1 + self.seen["rows"] / 100)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = dict(state)


@dataclass(slots=True)
class Tally:
    calls: int = 0


class CountsInSlots(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.tally = plain(), Tally()

    def forward(self, x):
        self.tally.calls += 1
        return self.layers(x) / self.tally.calls


def swish(x, beta=1.0):
    return x * (beta * x).sigmoid()


class ComparesItsFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.activation = plain(), swish

    def forward(self, x):
        return self.layers(self.activation(x)) * (2 if self.activation is swish else 1)


def frozen_batch_norm():
    model = with_batch_norm()
    model[0].eval()
    return model


def changed(change):
    def make():
        model = plain()
        change(model[0])
        return model

    return make


def legacy_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(layer)


def lazy():
    return nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def locked():
    model = merging_lora()
    model.lock = threading.Lock()
    return model


def class_that_closes_over_a_layer():
    layer = nn.BatchNorm1d(4)

    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = layer, nn.Linear(4, 3)

        def forward(self, x):
            return self.head(layer(x))

    return Closed()


class Language(nn.Module):
    """A GPT-2, whose embedding is tied to its head, reading each feature as a token."""

    def __init__(self, adapt=lambda model: model):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
        rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = GPT2Config(**sizes, **rest, bos_token_id=0, eos_token_id=0)
        self.inner = adapt(GPT2LMHeadModel(config))

    def forward(self, x):
        return self.inner((x * 3 + 8).long().clamp(0, 15)).logits[:, -1, :3]


def add_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return get_peft_model(model, config)


def against_the_base(model, batch):
    with torch.no_grad(), model.inner.disable_adapter():
        reference = model(batch[0])
    return cross_entropy(model, batch) + F.mse_loss(model(batch[0]), reference)


@dataclass(frozen=True)
class Specimen:
    model: object
    loss: object = cross_entropy
    after_each_step: object = None
    """A function of the model, which a hook calls."""
    lacks: frozenset = field(default_factory=frozenset)
    """Of "copies", "replicas", "resume" and "pickling", what it cannot have."""

    def recipe(self, **changes):
        def optimizer(model):
            return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

        return Recipe(**{"model": self.model, "optimizer": optimizer, "loss": self.loss} | changes)


# These keep a state that is in no state dict, so that no checkpoint has it.
_FORGETS = frozenset(["resume"])

ZOO = {
    "merging LoRA": Specimen(merging_lora),
    "large merging LoRA": Specimen(large_merging_lora),
    "base from NumPy": Specimen(numpy_base),
    "wrapped forward": Specimen(wrapped_forward),
    "wrapped as a method": Specimen(wrapped_as_a_method),
    "wrapped by partial and torch": Specimen(wrapped_by_partial_and_torch),
    "hooks that close over it": Specimen(
        hooks_that_close_over_the_model, lacks=frozenset(["pickling"])
    ),
    "hook that reads a global": Specimen(hook_that_reads_a_global),
    "wrapper with a counter": Specimen(wrapper_with_a_counter, lacks=_FORGETS),
    "writes in eval mode": Specimen(WritesInEvalMode, lacks=_FORGETS),
    "counts in slots": Specimen(CountsInSlots, lacks=_FORGETS),
    "compares its function": Specimen(ComparesItsFunction),
    "alternating critic": Specimen(Alternating, freezes_the_critic_in_turn),
    "mean teacher": Specimen(MeanTeacher, after_each_step=move_the_teacher),
    "gradient hooks": Specimen(gradient_hooks),
    "keeps its distribution": Specimen(KeepsItsDistribution),
    "keeps a view": Specimen(KeepsAView),
    "activation checkpointing": Specimen(Recomputing),
    "LSTM": Specimen(Recurrent),
    "extra state": Specimen(ExtraState),
    "frozen batch norm": Specimen(frozen_batch_norm),
    "weight norm": Specimen(changed(parametrizations.weight_norm)),
    "legacy weight norm": Specimen(changed(legacy_weight_norm)),
    "spectral norm": Specimen(changed(parametrizations.spectral_norm)),
    "legacy spectral norm": Specimen(changed(nn.utils.spectral_norm)),
    "pruned": Specimen(changed(lambda layer: prune.l1_unstructured(layer, "weight", 0.5))),
    "lazy": Specimen(lazy, lacks=frozenset(["replicas"])),
    "holds a lock": Specimen(locked, lacks=frozenset(["copies", "replicas", "pickling"])),
    "class that closes over a layer": Specimen(
        class_that_closes_over_a_layer, lacks=frozenset(["copies", "replicas"])
    ),
    "GPT-2 with tied weights": Specimen(Language),
    "peft LoRA": Specimen(functools.partial(Language, add_lora), against_the_base),
}
