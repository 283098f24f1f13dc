"""Between a model and the weights in a checkpoint."""

from collections import OrderedDict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ..distributed.channel import Channel
from ..errors import CheckpointError, StateError
from ..models.base import LEFT_OUT, Base, can_be_left_out, is_left_out
from ..models.copying import copy_model
from ..models.forms import CHANGED, apply_the_masks, take_the_forms
from ..models.members import check_fits, match_names
from ..models.memory import LARGE, has_the_same_bits, hash_tensor, is_dense
from ..models.sharded import is_sharded, is_sharded_model, sharded_like, whole
from ..runtime.claims import refuse_if_claimed
from ..runtime.logs import get_logger
from ..storage import PathName, locate
from ..torch_compat import module_versions, plain_name, set_module_versions
from .files import Contents, is_a_weight, read, read_any
from .migrations import migrate
from .shards import Share

TRAINING = "training"
"""The file with those of replica 0's weights that train, where others are shown in "model"."""


def as_trained(contents: Contents) -> Contents:
    files = contents.weights.copy()
    files["model"] = files["model"] | files.pop(TRAINING, {})
    return contents._replace(weights=files)


def load_checkpoint(path: PathName, model: nn.Module) -> None:
    """Load the weights of a checkpoint, or of the newest resumable one in a folder, into `model`.

    Modules' extra state comes too, and either side may have been under torch.compile. This reads
    files, so keep it off the loop.

    Args:
        path: A checkpoint, such as one from `list_checkpoints`, or a folder of them. It may be
            sharded, and it may be an fsspec URL.
        model: The module to load them into. For a checkpoint of `weights="trainable"`, it must have
            the same frozen base.

    Raises:
        CheckpointError: If it is absent, damaged or another model's. No weight has changed then.
        StateError: If the model is in a live run.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_checkpoint takes a path and then a module; got {type(model)}")
    refuse_if_claimed(model)
    if is_sharded_model(model):
        raise StateError(
            "load_checkpoint needs a plain model. For a sharded one, use Sharding(initialize=path)"
        )
    load_share(path, model, Share(), Channel())


def load_share(path: PathName, model: nn.Module, share: Share, readers: Channel) -> None:
    """All the `readers` call this, and each loads its `share` of the weights."""
    read_one = partial(read, share=share, is_wanted=is_a_weight)
    checkpoint, contents = read_any(locate(path), get_logger().warning, read_one, readers)
    saved = migrate(contents, model).weights["model"]
    with ExitStack() as undo:
        take_the_forms(model, saved, undo, dtypes=False)
        weights = fitted(model, saved, (contents.state or {}).get("module_versions"))
        if faults := mismatches(model, weights, dtypes=False):
            raise CheckpointError(
                f"the checkpoint {checkpoint.path} is for another model: {'; '.join(faults)}"
            )
        undo.pop_all()
    load_weights(model, weights)


def without_the_base(weights: dict[str, Any], base: Base) -> dict[str, Any]:
    return weights | {name: LEFT_OUT + each for name, each in base.unchanged(weights).items()}


def load_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """A frozen or large tensor that is right already is not written to, since it may be shared."""
    given, spared = OrderedDict(weights), set[tuple[int, int]]()
    vars(given).update(getattr(weights, "__dict__", {}))
    for name, own in model.state_dict(keep_vars=True).items():
        new: Any = weights.get(name)
        may_be_shared = is_dense(own) and (own.nbytes >= LARGE or not own.requires_grad)
        if is_sharded(own) and name in weights:
            given[name] = sharded_like(own, new)
        elif may_be_shared and is_dense(new) and has_the_same_bits(own.detach(), new):
            spared.add((id(own), id(new)))
    with _WithoutCopying(spared):
        model.load_state_dict(given)
    apply_the_masks(model)


class _WithoutCopying(TorchFunctionMode):
    """Skips `copy_` for some pairs of tensors. Any write fails a backward pass that is due."""

    def __init__(self, pairs: set[tuple[int, int]]) -> None:
        super().__init__()
        self._pairs = pairs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_spared = func is torch.Tensor.copy_ and tuple(map(id, args)) in self._pairs
        return args[0] if is_spared else func(*args, **kwargs or {})


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Its state dict, less the parameters of lazy modules that have not been called yet."""
    weights = model.state_dict()
    for name in [name for name, value in weights.items() if is_lazy(value)]:
        del weights[name]
    return weights


def fitted(
    model: nn.Module, weights: dict[str, Any], versions: dict[str, Any] | None
) -> dict[str, Any]:
    """Saved `weights` and module `versions`, as this model's load_state_dict takes them.

    What was left out is filled in from the model. Raises CheckpointError if that has another base.
    """
    own = model.state_dict()
    names = match_names(weights, own)
    result = OrderedDict[str, Any]((name, value) for name, value in own.items() if is_lazy(value))
    result.update((names[name], value) for name, value in weights.items() if name != CHANGED)
    for name, value in result.items():
        if is_left_out(value):
            result[name] = mine = own.get(name)
            if not (can_be_left_out(mine) and LEFT_OUT + hash_tensor(whole(mine)) == value):
                raise CheckpointError(
                    'the checkpoint was saved with weights="trainable", for another frozen base: '
                    f"this model's {name} is missing or differs. It needs a model from the same "
                    "pretrained weights, dtype and seed, whose base has not been trained since. "
                    "No weight has changed"
                )
    metadata = module_versions(own) or {}
    if versions is not None and versions.keys() != metadata.keys():
        # A compiled module and its wrapper have one plain name, and the module comes last.
        plain = {plain_name(name): version for name, version in versions.items()}
        versions = {name: plain[plain_name(name)] for name in metadata if plain_name(name) in plain}
    set_module_versions(result, metadata if versions is None else versions)
    return result


def mismatches(model: nn.Module, weights: dict[str, Any], dtypes: bool) -> list[str]:
    """Why `weights` cannot be loaded, found without changing the model."""
    own = model.state_dict()
    faults = check_fits(own, weights, dtypes)
    if not faults or not check_fits(own, weights):
        return faults
    try:  # A module may resize its buffers as it loads, as quantization observers do.
        trial = copy_model(model).model
        trial.load_state_dict(weights)
    except Exception:
        return faults
    return check_fits(trial.state_dict(), weights, dtypes) and faults
