"""Everything that a run is at one step: what a checkpoint holds, and putting it back."""

from collections import OrderedDict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.bookmark import Bookmark, mark, rewind, why_inexact
from ..data.dealer import Dealer
from ..errors import CheckpointError
from ..events.bus import Bus
from ..events.types import ValidationEnded
from ..training.models import check_fits, copy_model, fingerprint
from ..training.rate import Change
from ..training.replica import Replica
from .checkpoints.files import Contents
from .plan import Plan
from .validation import Job, Validator


class RunState:
    """`collect` and `restore` are for a worker thread, while every replica is parked."""

    def __init__(self, bus: Bus, plan: Plan) -> None:
        self.replicas: list[Replica] = []
        self.validator: Validator | None = None
        self.length: int | None = None
        self.order_seed: int | None = None
        """What the processes of a job shuffle their common Arrays by."""
        self.epochs = plan.epochs
        """The epoch after which it is finished."""
        self.epoch = 0
        self.in_epoch = False
        self.dealer: Dealer | None = None
        self.resumed_at: Bookmark | None = None
        """Where the epoch that was broken off goes on, until it has been opened again."""
        self.unconsumed: list[Any] = []
        self.validation_owed = False
        self.validated: object = None
        self._bus = bus
        self._plan = plan

    def collect(self, plugins_elsewhere: dict[str, Any]) -> Contents:
        step, validator = self.replicas[0].step, self.validator
        backlog = list(validator.backlog) if validator else []
        history = list(validator.history) if validator else []
        earlier = [job for job in backlog if job.step < step]
        weights = {_file(each.index): each.model.state_dict() for each in self.replicas}
        weights |= {f"unscored-{job.step}": job.model.state_dict() for job in earlier}
        if self.in_epoch and self.dealer is not None:
            bookmark = self.dealer.bookmark()
        else:
            bookmark = self.resumed_at or mark(self._plan.source)
        rate = self.replicas[0].rate.latest()
        state = {
            "replicas": [replica.state_dict() for replica in self.replicas],
            "module_versions": getattr(weights["model"], "_metadata", None),
            "order_seed": self.order_seed,
            "rate": None if rate is None else [rate.wanted, rate.scheduled],
            "data": {"in_epoch": self.in_epoch, "length": self.length, **vars(bookmark)},
            "validation": {
                "owed": self.validation_owed or len(earlier) < len(backlog),
                "unscored": [[job.step, job.epoch] for job in earlier],
                "history": [asdict(event) for event in history],
            },
            "plugins": self._bus.plugins.state_dicts() | plugins_elsewhere,
        }
        return Contents(step, self.epoch, history[-1].metrics if history else {}, weights, state)

    def restore(self, path: Path, contents: Contents) -> None:
        """The weights go last, so that whatever is refused leaves them as they were."""
        state = contents.state
        assert state is not None
        if faults := self._misfits(contents.weights, state["replicas"]):
            raise CheckpointError(
                f"the checkpoint {path} is for another model or set-up: {'; '.join(faults)}. Use "
                "the recipe that made it, or load its model.safetensors and start a new run"
            )
        self._bus.plugins.load_state_dicts(state["plugins"])
        self.order_seed = state.get("order_seed")
        self._restore_data(state["data"], contents.epoch)
        for replica, own in zip(self.replicas, state["replicas"], strict=True):
            replica.load_state_dict(own)
        for name, weights in contents.weights.items():
            contents.weights[name] = OrderedDict(weights)
            vars(contents.weights[name])["_metadata"] = state["module_versions"]
        for replica in self.replicas:
            replica.model.load_state_dict(contents.weights[_file(replica.index)])
        if state["rate"] is not None:
            self.replicas[0].rate.ask(Change(*state["rate"]))
        if self.validator is not None:
            self._restore_validation(self.validator, state["validation"], contents)

    def _misfits(self, weights: dict[str, Any], saved: list[dict[str, Any]]) -> list[str]:
        if len(saved) != len(self.replicas):
            return [f"it has {len(saved)} replica(s), not {len(self.replicas)}"]
        first = self.replicas[0]
        theirs, ours = saved[0]["form"], first.form()
        return check_fits(first.model.state_dict(), weights["model"], dtypes=True) or [
            f"its {part} is {theirs[part]}, not {ours[part]}"
            for part in ours
            if theirs[part] != ours[part]
        ]

    def _restore_data(self, data: dict[str, Any], epoch: int) -> None:
        source = self._plan.source
        self.epoch, self.in_epoch, length = epoch, data.pop("in_epoch"), data.pop("length")
        bookmark = Bookmark(**data)
        rewind(source, bookmark)
        self.resumed_at = bookmark if self.in_epoch else None
        why = why_inexact(source)
        if self.in_epoch and length != self.length and not source.feed:
            why = f"it had {length} batches, and has {self.length} now"
        if why is not None:
            self._bus.supervisor.log().warning(f"{source.name} may not resume exactly: {why}")

    def _restore_validation(
        self, validator: Validator, saved: dict[str, Any], contents: Contents
    ) -> None:
        model = self.replicas[0].model
        validator.history.extend(ValidationEnded(**event) for event in saved["history"])
        for step, epoch in saved["unscored"]:
            snapshot = copy_model(model).eval()
            snapshot.load_state_dict(contents.weights[f"unscored-{step}"])
            validator.backlog.append(Job(snapshot, step, epoch))
        self.validation_owed = saved["owed"]
        if validator.history and validator.history[-1].step == contents.step and not saved["owed"]:
            self.validated = (contents.step, fingerprint(model))


def _file(replica: int) -> str:
    return f"replica-{replica}" if replica else "model"
