"""The plugins of one run, and their state."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import blame
from ..runtime.claims import Claims
from ..runtime.executor import run_once
from .plugin import Plugin, ShardPlan
from .registry import PluginEntry, Registered, load_plugin, register
from .types import GradientsReady


class PluginSet:
    def __init__(self, claims: Claims, replicas: int, rank: int) -> None:
        self.members: list[Registered] = []
        self.loaded: dict[str, Any] = {}
        """The states that it was resumed with, which may name plugins in another process."""
        self._claims = claims
        self._replicas = replicas
        self._rank = rank

    async def resolve(self, entries: Sequence[PluginEntry]) -> None:
        """Load the names, call the factories, and claim the instances for this run."""
        loaded = [await run_once(load_plugin, e) if isinstance(e, str) else e for e in entries]
        registered = register(loaded, self._replicas)
        names: Counter[str] = Counter()
        for owner in registered:
            names[owner.name] += 1
            owner.key = owner.name + f"#{names[owner.name]}" * (names[owner.name] > 1)
            if isinstance(owner.entry, Plugin):
                self._claims.take(
                    [owner.entry],
                    f"this {owner.name} is in a live run; give each run an instance of its own, "
                    "or a factory, as in plugins=[lambda: MyPlugin(...)]",
                )
        self.members = [
            owner
            for owner in registered
            if not (self._rank and getattr(owner.entry, "first_rank_only", False))
        ]

    @property
    def in_lockstep(self) -> bool:
        """Whether every replica takes every step."""
        return self._replicas == 1 or not self.syncs_independently

    @property
    def syncs_independently(self) -> bool:
        """Whether a replica, even a lone one, may be given others' weights at any step."""
        syncs = {owner.entry.sync for owner in self.members if isinstance(owner.entry, Plugin)}
        return "independent" in syncs

    @property
    def shard_plan(self) -> ShardPlan | None:
        plans = (getattr(owner.entry, "shard_plan", None) for owner in self.members)
        return next(filter(None, plans), None)

    @property
    def averages_gradients(self) -> bool:
        """Whether a lock-step sync plugin acts on gradients, so that all replicas step alike."""
        return self.shard_plan is None and any(
            getattr(owner.entry, "sync", None) == "lockstep"
            and _has_a_hook_on(owner, GradientsReady)
            for owner in self.members
        )

    def sync_that_restores(self) -> tuple[str, Plugin] | None:
        """The sync plugin and its key, if it can take up its replicas' own weights."""
        for owner in self.members:
            plugin = owner.entry
            if isinstance(plugin, Plugin) and plugin.sync:
                return None if type(plugin).restore is Plugin.restore else (owner.key, plugin)
        return None

    def sync_without_a_hook_on(self, kind: type) -> str | None:
        """The name of the sync plugin, if there is one and it does not wait for such events."""
        for owner in self.members:
            if getattr(owner.entry, "sync", None) and not _has_a_hook_on(owner, kind):
                return owner.name
        return None

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for key, plugin in stateful(self.members):
            try:
                states[key] = plugin.state_dict()
            except Exception as error:
                raise blame(error, f"{plugin.name}.state_dict")  # noqa: B904
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self.loaded = states
        load_state_dicts(self.members, states)


def _has_a_hook_on(owner: Registered, kind: type) -> bool:
    hooks = [each for each in owner.handlers if each.interest.waits and each.is_ever_due]
    return any(issubclass(kind, each.interest.kinds) for each in hooks)


def stateful(members: list[Registered]) -> Iterator[tuple[str, Plugin]]:
    for owner in members:
        plugin = owner.entry
        if isinstance(plugin, Plugin) and type(plugin).state_dict is not Plugin.state_dict:
            yield owner.key, plugin


def load_state_dicts(members: list[Registered], states: dict[str, Any]) -> None:
    """A plugin that the states do not name starts afresh."""
    for key, plugin in stateful(members):
        try:
            if key in states:
                plugin.load_state_dict(states[key])
        except Exception as error:
            raise blame(error, f"{plugin.name}.load_state_dict")  # noqa: B904
