"""Everything that a run is at one step: what a checkpoint holds, and putting it back."""

from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data.bookmark import Bookmark, mark, rewind, why_inexact
from ..data.dealer import Dealer
from ..data.digests import digest_source
from ..errors import CheckpointError
from ..events.bus import Bus
from ..events.types import ValidationEnded
from ..runtime.randomness import RandomStream, derive_seed
from ..training.models import fingerprint, match_names
from ..training.rate import Change
from ..training.replica import Replica
from .checkpoints.encoding import check_savable
from .checkpoints.files import Contents
from .checkpoints.weights import fitted, misfits, weights_of
from .loss_state import LossState
from .plan import Plan, Setup
from .validation import StandIn, Validator


class RunState:
    """`collect` and `restore` are for a worker thread, while every replica is parked."""

    loss: LossState

    def __init__(self, bus: Bus, setup: Setup, plan: Plan) -> None:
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
        self._seed = setup.seed
        self._bus = bus
        self._plan = plan

    @property
    def stand_in(self) -> StandIn | None:
        return None if self.validator is None else self.validator.stand_in

    def is_the_model_at_hand(self) -> bool:
        """Whether the model, or its stand-in, is as training left it."""
        validator = self.validator
        return validator is None or validator.stand_in is not None or not validator.has_the_model

    def mark_the_source(self) -> Bookmark:
        """The source's place between epochs. A loader may draw numbers when asked for its state."""
        supervisor, source = self._bus.supervisor, self._plan.source
        if source.in_memory:
            return mark(source)
        seed = derive_seed(self._seed, "data's state", self.epoch)
        with RandomStream(seed, supervisor.name, source.name, supervisor.out_of_patience).aside():
            return mark(source)

    def check_savable(self, start: Bookmark) -> None:
        """Raise now what the first save would. `start` is the place of the source."""
        contents = self.collect({}, start)
        check_savable(contents.weights, "weights")
        check_savable(contents.state, "state")

    def collect(self, plugins_elsewhere: dict[str, Any], place: Bookmark | None = None) -> Contents:
        step, validator, stand_in = self.replicas[0].step, self.validator, self.stand_in
        backlog = list(validator.backlog) if validator else []
        history = list(validator.history) if validator else []
        earlier = [job for job in backlog if job.step < step]
        models = [(stand_in or self.replicas[0]).model, *(r.model for r in self.replicas[1:])]
        weights = {_file(index): weights_of(model) for index, model in enumerate(models)}
        weights |= {f"unscored-{job.step}": job.weights() for job in earlier}
        rate = self.replicas[0].rate.latest()
        state = {
            "replicas": [
                r.state_dict(model) for r, model in zip(self.replicas, models, strict=True)
            ],
            "loss": stand_in.loss_state if stand_in else self.loss.state_dict(),
            "module_versions": getattr(weights["model"], "_metadata", None),
            "order_seed": self.order_seed,
            "rate": None if rate is None else [rate.wanted, rate.scheduled],
            "data": self._collect_data(place),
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
        state, model = contents.state, self.replicas[0].model
        assert state is not None
        renamed = match_names(contents.weights["model"], model.state_dict())
        for name, weights in contents.weights.items():
            contents.weights[name] = fitted(model, weights, state["module_versions"])
        if faults := self._misfits(contents.weights, state["replicas"]):
            raise CheckpointError(
                f"the checkpoint {path} is for another model or set-up: {'; '.join(faults)}. Use "
                "the recipe that made it, or load its model.safetensors and start a new run"
            )
        if renamed := {old: new for old, new in renamed.items() if old != new}:
            for owner in (state, *state["replicas"]):  # Plugins keep tensors by these names too.
                owner["plugins"] = _rename(owner["plugins"], renamed)
        self._bus.plugins.load_state_dicts(state["plugins"])
        self.order_seed = state.get("order_seed")
        self._restore_data(state["data"], contents.epoch)
        for replica, own in zip(self.replicas, state["replicas"], strict=True):
            replica.load_state_dict(own)
        self.loss.load_state_dict(state.get("loss", {}))
        for replica in self.replicas:
            replica.model.load_state_dict(contents.weights[_file(replica.index)])
        if state["rate"] is not None:
            self.replicas[0].rate.ask(Change(*state["rate"]))
        if self.validator is not None:
            self._restore_validation(self.validator, state["validation"], contents)

    @cached_property
    def _rows(self) -> str | None:
        return digest_source(self._plan.source.batches)

    def _collect_data(self, place: Bookmark | None) -> dict[str, Any]:
        if place is None and self.in_epoch and self.dealer is not None:
            place = self.dealer.bookmark()
        place = place or self.resumed_at or self.mark_the_source()
        samplers = {}
        for name, value in place.samplers.items():
            try:
                check_savable(value, f"its {name}")
                samplers[name] = value
            except CheckpointError as error:
                warning = f"{self._plan.source.name} may not resume exactly: {error}"
                self._bus.supervisor.warn_once(warning, topic="samplers")
        data = {"in_epoch": self.in_epoch, "length": self.length, "rows": self._rows}
        return data | vars(place) | {"samplers": samplers}

    def _misfits(self, weights: dict[str, Any], saved: list[dict[str, Any]]) -> list[str]:
        if len(saved) != len(self.replicas):
            return [f"it has {len(saved)} replica(s), not {len(self.replicas)}"]
        first = self.replicas[0]
        return misfits(first.model, weights["model"], dtypes=True) or first.misfits(saved[0])

    def _restore_data(self, data: dict[str, Any], epoch: int) -> None:
        source = self._plan.source
        self.epoch, self.in_epoch = epoch, data["in_epoch"]
        bookmark = Bookmark(**{f.name: data[f.name] for f in fields(Bookmark) if f.name in data})
        if self.in_epoch:
            source.set_epoch(epoch - 1)
        rewind(source, bookmark, self.in_epoch)
        self.resumed_at = bookmark if self.in_epoch else None
        why = why_inexact(source)
        if self.in_epoch and data["length"] != self.length and not source.feed:
            why = f"it had {data['length']} batches, and has {self.length} now"
        elif self.in_epoch and self._rows and data.get("rows") not in (None, self._rows):
            why = "its rows, or the way that they are cut into batches, have changed"
        if why is not None:
            bookmark.last_batch = None  # One warning is enough.
            self._bus.supervisor.log().warning(f"{source.name} may not resume exactly: {why}")

    def _restore_validation(
        self, validator: Validator, saved: dict[str, Any], contents: Contents
    ) -> None:
        model = self.replicas[0].model
        validator.history.extend(ValidationEnded(**event) for event in saved["history"])
        for step, epoch in saved["unscored"]:
            job = validator.make_job(model, step, epoch, on_a_copy=True)
            if job.subject.is_copy:
                weights = contents.weights[f"unscored-{step}"]
                job.subject.model.load_state_dict(weights)
                validator.backlog.append(job._replace(kept=weights))
        self.validation_owed = saved["owed"]
        if validator.history and validator.history[-1].step == contents.step and not saved["owed"]:
            validator.latest = (contents.step, fingerprint(model))


def _rename(state: Any, names: dict[str, str]) -> Any:
    if type(state) is dict:
        return {_rename(key, names): _rename(value, names) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_rename(each, names) for each in state)
    return names.get(state, state) if isinstance(state, str) else state


def _file(replica: int) -> str:
    return f"replica-{replica}" if replica else "model"
