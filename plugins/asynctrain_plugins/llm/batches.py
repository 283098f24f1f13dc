"""From completions to a batch, and from a batch to the log-probabilities that train."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .sequences import Completion


class _Row(NamedTuple):
    episode: int
    ids: list[int]
    turns: list[Completion]


def pack(
    episodes: Sequence[Sequence[Completion] | Completion], rewards: Sequence[float] | Tensor
) -> dict[str, Tensor] | None:
    """Make a batch of the very ids that were sampled. Turns that extend one another share a row.

    Args:
        episodes: The completions of each, in order. A lone completion is an episode of one turn.
        rewards: One for each episode.

    Returns:
        `input_ids`, `attention_mask`, `mask`, `log_probs` and `temperature`, padded on the right to
        one shape. `mask` is true at each sampled token. `rewards` and `episode` have one entry for
        each row. If there is no completion at all, it is None, by which a play gives nothing.
    """
    if len(episodes) != len(rewards):
        raise ValueError(f"give one reward for each of the {len(episodes)} episodes; got {rewards}")
    rows = [row for number, each in enumerate(episodes) for row in _rows_of(number, each)]
    if not rows:
        return None
    ids = [torch.tensor(row.ids) for row in rows]
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
    }
    shape = batch["input_ids"].shape
    batch["mask"] = torch.zeros(shape, dtype=torch.bool)
    batch["log_probs"], batch["temperature"] = torch.zeros(shape), torch.ones(shape)
    for number, row in enumerate(rows):
        for turn in row.turns:
            span = (number, slice(len(turn.prompt), len(turn.prompt) + len(turn.tokens)))
            batch["mask"][span], batch["temperature"][span] = True, turn.temperature
            batch["log_probs"][span] = torch.tensor(turn.log_probs)
    batch["rewards"] = torch.tensor([float(rewards[row.episode]) for row in rows])
    return batch | {"episode": torch.tensor([row.episode for row in rows])}


def _rows_of(episode: int, turns: Sequence[Completion] | Completion) -> list[_Row]:
    rows: list[_Row] = []
    for turn in [turns] if isinstance(turns, Completion) else turns:
        before = [row for row in rows if turn.prompt[: len(row.ids)] == row.ids]
        if not before:
            rows.append(_Row(episode, [], []))
        row = max(before or rows[-1:], key=lambda each: len(each.ids))
        row.ids[:] = [*turn.prompt, *turn.tokens]
        row.turns.append(turn)
    return rows


def token_log_probs(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """The log-probability of each sampled token at its temperature, with gradients.

    Dropout is off for it, and gradient checkpointing stays on. Logits are computed only for the
    sampled tokens, and not for prompts or padding.

    Args:
        model: The causal language model, as a loss gets it.
        batch: What `pack` has made.

    Returns:
        A tensor like `batch["log_probs"]`, and on-policy equal to it. Outside the mask it is 0.
    """
    ids, mask = batch["input_ids"], batch["mask"]

    def select(states: Tensor) -> Tensor:
        """A prompt that peft has learned comes before the tokens."""
        return states[:, 1 - ids.shape[1] :][mask[:, 1:]][None]

    with ExitStack() as stack:
        head = model.get_output_embeddings()
        stack.enter_context(head.register_forward_pre_hook(lambda _, args: (select(args[0]),)))
        for layer in model.modules():
            is_a_layer = isinstance(layer, GradientCheckpointingLayer)
            if is_a_layer and layer.gradient_checkpointing and layer.training:
                stack.enter_context(_checkpointed(layer))
        stack.enter_context(_in_eval_mode(model))
        inputs = {"input_ids": ids[:, :-1], "attention_mask": batch["attention_mask"][:, :-1]}
        (logits,) = model(**inputs, use_cache=False).logits
    scaled = logits.float() / batch["temperature"][mask][:, None]
    chosen = -nn.functional.cross_entropy(scaled, ids[mask], reduction="none")
    return chosen.new_zeros(ids.shape).masked_scatter(mask, chosen)


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Without calling `eval()`, in which some adapters merge their weights."""
    training = [each for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True


@contextmanager
def _checkpointed(layer: nn.Module) -> Iterator[None]:
    """transformers checkpoints only in train mode, and would compute again with dropout."""

    def compute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _in_eval_mode(layer):
            return forward(*args, **kwargs)

    own = vars(layer).get("forward")
    vars(layer)["forward"] = partial(checkpoint, compute, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        del vars(layer)["forward"]
        vars(layer).update({} if own is None else {"forward": own})
