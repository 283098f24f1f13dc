"""A replica's side of the arithmetic: what to push, and how to apply a pull to the model."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from asynctrain import Context

from ..compression import Compression, add_decoded
from ..tensors import Layout, ModelTensors, all_finite, as_real
from .messages import JoinReply, JoinRequest, Payload, Push, encode, form_of


class ReplicaState:
    """Tracks how a replica's model differs from what it last exchanged with the server.

    Everything that must survive a resume is in the dict `state`. Its "anchor" is the flat weights
    as of the last push or pull, so the model minus the anchor is the progress to push. "weight" is
    the loss weight behind that progress, and "sent" holds the last exchanged value of each tensor
    outside the flat weights.

    With compression, "residual" is what the pushes have left out, and "view" is the server's
    weights as rebuilt from the pulls. "up" and "down" are the codec's state in each direction.
    """

    def __init__(
        self,
        ctx: Context,
        model: ModelTensors,
        compression: Compression | None,
        state: dict[str, Any],
    ) -> None:
        self.state, self.is_resumed = state, "weight" in state
        self.model = model
        self._ctx, self._compression = ctx, compression
        self._layout = Layout.of(self.model.trained())
        self._sent = {name: _copy(buffer) for name, buffer in self.model.buffers().items()}
        self._has_warned = False
        self.state.setdefault("weight", 0.0)

    def join_request(self, run: str, is_fresh: bool) -> JoinRequest:
        """Describe the model to the server.

        Frozen parameters get a digest only if `is_fresh`, since a model that has been trained may
        have changed them before they were frozen.
        """
        model = self.model
        tensors = model.parameters | model.buffers()
        frozen = model.frozen if is_fresh else []
        return JoinRequest(
            run=run,
            replica=self._ctx.replica,
            size=self._layout.size * model.dtype.itemsize + Payload(values=self._sent).nbytes,
            forms={n: form_of(t) for n, t in tensors.items()},
            frozen={name: _digest(model.parameters[name]) for name in frozen},
            shapes=self._layout.shapes,
            unfilled=model.unfilled_buffers(),
        )

    def initial(self) -> Payload:
        """Return the weights as of the last push, for a server that has none or has lost them."""
        if "anchor" in self.state:
            flat = self.state["anchor"] - self.state.get("residual", 0)
        else:
            flat = self._layout.flatten(self.model.parameters, self.model.dtype)
        return Payload(dense=flat, values=dict(self._sent))

    def set_layout(self, joined: JoinReply) -> None:
        """Adopt the server's layout of the flat weights, and allocate the buffers for it."""
        layout = self._layout = Layout(joined.shapes)
        state, model = self.state, self.model
        if "anchor" not in state:
            state["anchor"] = layout.flatten(model.parameters, model.dtype)
        self._change = torch.empty_like(state["anchor"])
        self._anchors, self._changes = layout.views(state["anchor"]), layout.views(self._change)
        if self._compression is None:
            state.pop("view", None)
        elif "view" not in state:
            state["view"] = state["anchor"].clone()
        if self._compression is not None and "residual" not in state:
            state["residual"] = torch.zeros_like(self._change)
        self._sent = state.setdefault("sent", self._sent)

    def refresh(self) -> None:
        """Pick up a hook's changes to the model, and reject any that break the server's layout."""
        before = self.model.parameters
        self.model.refresh()
        now = self.model.parameters
        if now is before:
            return
        for name in self._anchors:
            if name not in now or as_real(now[name]).shape != self._anchors[name].shape:
                raise ValueError(
                    f"{name} has been removed from the model or given another shape, and the "
                    "parameter server cannot follow that. Begin a new run and server, or use "
                    "GradientAveraging() or ParameterAveraging(every=10)"
                )

    def make_push(self, is_last: bool) -> Push:
        """Return the progress since the last push, and move the anchor up to the model.

        A model that is no longer finite is rolled back instead. Call this on the replica's thread.
        """
        self.refresh()
        ctx, state, model = self._ctx, self.state, self.model
        push = Push(weight=state["weight"], schedule_step=ctx.schedule_step, is_last=is_last)
        state["weight"] = 0.0
        if not push.weight and not is_last:
            return push
        now = {name: as_real(model.parameters[name]).cpu() for name in self._anchors}
        for name, anchor in self._anchors.items():
            torch.sub(now[name], anchor, out=self._changes[name])
        late = self._late_parameters()
        if not all_finite([self._change, *late.values()]) or model.has_nan_buffer():
            ctx.log.warning("left a replica out of this sync: its weights are not finite")
            self._roll_back()
            push.weight, now = 0.0, self._anchors
        if not push.weight:
            owed = (self._change, state.get("residual", self._change))
            if not (is_last and any(flat.any() for flat in owed)):
                return push
            push.weight = state.get("last_weight", 1.0)
        for name, anchor in self._anchors.items():
            anchor.copy_(now[name])
        for name, tensor in (model.buffers() | late).items():
            if name not in self._sent or not torch.equal(tensor.cpu(), self._sent[name]):
                push.values[name] = self._sent[name] = _copy(tensor)
        push.dense, state["last_weight"] = self._change, push.weight
        return push

    def compress(self, push: Push) -> Push:
        """Encode a push, and keep what the codec leaves out as the residual.

        The last push is sent dense, with the residual added, so that nothing is lost. Any thread
        may call this.
        """
        if push.dense is not None and (residual := self.state.get("residual")) is not None:
            if push.is_last or self._compression is None:
                push.dense += residual
                residual.zero_()
            else:
                residual += push.dense
                state = self.state.setdefault("up", {})
                push.encoded, push.dense = encode(self._compression, residual, state), None
                add_decoded(self._compression, push.encoded, residual, sign=-1)
        return push

    @torch.no_grad()
    def apply_pull(self, reply: Payload, keep_progress: bool) -> None:
        """Set the model to the server's weights plus the residual. Call on the replica's thread.

        With `keep_progress`, the updates made since the last push are kept on top.
        """
        self.refresh()
        flat, view, model = reply.dense, self.state.get("view"), self.model
        if view is not None and flat is not None:
            view.copy_(flat)
        elif view is not None and self._compression is not None and reply.encoded is not None:
            add_decoded(self._compression, reply.encoded, flat := view)
        if flat is not None and "residual" in self.state:
            # Keep the unsent part in the model. Otherwise the replica would learn it again after
            # every pull, and the sum would overshoot.
            flat = torch.add(flat, self.state["residual"], out=self._change)
        for name, theirs in self._layout.views(flat).items() if flat is not None else ():
            own, anchor = as_real(model.parameters[name]), self._anchors[name]
            rounded = theirs.to(own.dtype)
            own.copy_((own.cpu() - anchor).add_(rounded) if keep_progress else rounded)
            anchor.copy_(rounded)
        for name, value in reply.values.items():
            if keep_progress and name in model.parameters and name in self._sent:
                # In this order, a parameter that has not moved gets the very bits of the server's.
                own = model.parameters[name]
                own.copy_((own.cpu() - self._sent[name]).add_(value))
            else:
                model.load(name, value)
            self._sent[name] = value

    def _late_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that were unfrozen or added after the layout was fixed."""
        late = {n: p for n, p in self.model.trained().items() if n not in self._anchors}
        if late and self._compression is not None and not self._has_warned:
            self._has_warned = True
            self._ctx.log.warning(
                f"{next(iter(late))} was frozen when the server got its weights, so it is sent "
                "uncompressed; to avoid that, begin a new run and server when you unfreeze"
            )
        return late

    def _roll_back(self) -> None:
        """Restore the weights of the last exchange, and reset the optimizer."""
        for optimizer in self._ctx.optimizers.values():
            optimizer.state.clear()
        self._change.zero_()
        for name, anchor in self._anchors.items():
            as_real(self.model.parameters[name]).copy_(anchor)
        for name, value in self._sent.items():
            self.model.load(name, value)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _digest(tensor: Tensor) -> str:
    """Hash a sample of the tensor's entries, since a frozen model may be huge."""
    flat = tensor.detach().to_dense().flatten()
    sample = flat[:: max(1, len(flat) // 256)].tolist()
    return hashlib.blake2b(repr(sample).encode(), digest_size=8).hexdigest()
