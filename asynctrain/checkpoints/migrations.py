"""Bringing checkpoints of formats 1 to 3 into today's format. No other module knows of them."""

import hashlib
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import CheckpointError, signature
from ..models.base import LEFT_OUT, can_be_left_out, is_left_out
from ..models.members import match_names
from ..models.memory import hash_tensor
from ..models.sharded import whole
from .optimizer_state import read_settings

if TYPE_CHECKING:
    from .files import Contents

_ROW, _CHUNK = 2**12, 2**21  # Bytes.


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("version") not in (1, 2, 3):
        return fields
    origin: dict[str, Any] = {"run": None, "changes": 0, "lineage": [], "by_checkpointer": False}
    return {"revision": 0, "metadata": {}} | fields | origin


def migrate(contents: "Contents", model: nn.Module, optimization: Any = None) -> "Contents":
    """It takes from `model`, and from its first `Optimization`, what a format did not record.

    Without the latter, only the weights are migrated.
    """
    if contents.version >= 4:
        return contents
    state = contents.state
    if state is not None and optimization is not None:
        state = {"loss": {}} | state
        state["replicas"] = [_replica(each, optimization) for each in state["replicas"]]
        if "data" in state:  # A Trainer has neither of these two.
            state["data"] = _data(state["data"]) | {"epoch": contents.epoch}
            state["validation"] = _validation(state["validation"])
    weights = {name: _weights(each, model) for name, each in contents.weights.items()}
    return contents._replace(weights=weights, state=state)


def _replica(saved: dict[str, Any], optimization: Any) -> dict[str, Any]:
    empty: dict[str, Any] = {key: {} for key in ("switches", "totals", "held", "update")}
    counts = {"schedule": [saved["step"], 0], "applies": saved["step"], "revision": 0}
    if "optimizers" in saved or "groups" in saved:
        return empty | counts | {"inherited": []} | saved
    # Format 1 matched an optimizer's state by position, and did not keep its settings.
    own = optimization.state_dict()
    if (theirs := saved["form"]["optimizer"]) != (ours := own["form"]["optimizer"]):
        raise CheckpointError(
            f"the checkpoint is for another model or set-up: its optimizer is {theirs}, not {ours}"
        )
    inferred = {
        "groups": own["groups"] | {"outside": {}},
        "settings": _infer_settings(saved, optimization.schedule.scheduler),
    }
    return empty | counts | {"inherited": []} | inferred | saved


def _infer_settings(saved: dict[str, Any], scheduler: object) -> dict[str, str]:
    arguments = signature(type(scheduler)).parameters if scheduler else {}
    cycled = ("momentum", "betas") if "cycle_momentum" in arguments else ()
    groups = [
        {name: value for name, value in group.items() if name not in cycled}
        for group in saved["optimizer"].get("param_groups", ())
    ]
    return read_settings(groups, {k: v for k, v in saved["scheduler"].items() if k in arguments})


def _data(saved: dict[str, Any]) -> dict[str, Any]:
    """None stands for what is not known, as it does for a source that does not say."""
    unknown = ["rows", "random_after", "last_batch", "accumulate", "trained", "left_out"]
    cut = {"batch_size": None, "sampler": None}
    return dict.fromkeys(unknown) | {"cut": cut} | saved


def _validation(saved: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(saved["owed"], bool):
        return saved
    unscored = [[*each, 0][:3] for each in saved["unscored"]]  # With a revision of 0.
    return saved | {"owed": [None] * saved["owed"], "unscored": [[*e, [None]] for e in unscored]}


def _weights(saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Each checksum that the model's tensor has becomes its hash. The others match no hash."""
    marks = {name: value for name, value in saved.items() if is_left_out(value)}
    own, hashes = model.state_dict() if marks else {}, dict.fromkeys(marks, LEFT_OUT)
    for name, own_name in match_names(marks, own).items():
        if can_be_left_out(mine := own.get(own_name)):
            tensor = whole(mine)
            if LEFT_OUT + _checksum(tensor) == marks[name]:
                hashes[name] += hash_tensor(tensor)
    return saved | hashes


def _checksum(tensor: Tensor) -> str:
    """A hash of the row and column sums of its bits."""
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK):
        table = F.pad(chunk, (0, -len(chunk) % _ROW)).view(-1, _ROW).view(torch.int32).long()
        places = torch.arange(table.shape[1], device=table.device)
        sums = torch.cat([table.sum(1), table.sum(0), (table * places).sum(1)])
        digest.update(sums.cpu().numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:32]
