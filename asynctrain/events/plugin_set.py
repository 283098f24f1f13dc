"""The plugins of one run: resolving what was given, and keeping their handlers and state."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import accepts, blaming, check_every, is_async, signature
from ..runtime.claims import Claims
from ..runtime.clock import SYNC
from ..runtime.executor import run_once
from .plugin import Declared, Interest, Plugin, ShardPlan
from .types import FREQUENT, EpochEnded, EpochStarted, GradientsReady, ReplicaEvent, StepEnded

PluginEntry: TypeAlias = Plugin | str | Callable[..., Any]

GROUP = "asynctrain.plugins"
_ENTRIES = (
    "plugins= takes a list of Plugin instances, functions decorated with @hook(Event) or "
    "@observer(Event), factories that need no arguments, and entry-point names"
)


def load_plugin(name: str) -> Any:
    """Import what an installed package publishes as `name` in the group asynctrain.plugins.

    Returns:
        Usually the plugin's class, for you to call with its arguments.

    Raises:
        ValueError: If no installed package publishes that name. The message lists those that are.
    """
    from importlib.metadata import entry_points  # Here, since few runs need it.

    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise ValueError(f"no plugin is named {name!r}; installed: {sorted(installed.names)}")
    return installed[name].load()


class Handler:
    """One hook or observer, for the length of one run."""

    def __init__(
        self, owner: object, name: str, function: Callable[..., Any], interest: Interest
    ) -> None:
        self.name = f"the {'hook' if interest.waits else 'observer'} {name}"
        self.activity = SYNC if isinstance(owner, Plugin) and owner.sync else f"hook {name}"
        self.function = function
        self.interest = interest
        self.is_async = is_async(function)
        every = interest.every(owner) if callable(interest.every) else interest.every
        self.every, self.interval = check_every(every)
        self.is_ever_due = every is not None
        if self.interval is not None and not (interest.waits and interest.kinds == (StepEnded,)):
            raise TypeError(
                f"{self.name} has a timedelta as every=, which only @hook(StepEnded) takes"
            )
        self.was_called = False
        self._occurrences = itertools.count(1)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{self.name} is a generator, so its body would never run; drop `yield`"
            )
        if not accepts(function, "event", "ctx"):
            first = "self, " if isinstance(owner, Plugin) else ""
            raise TypeError(
                f"{self.name} takes {signature(function)}, but is called with an event "
                f"and a context; write `def {name.rpartition('.')[2]}({first}event, ctx)`"
            )

    def is_due_at(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def is_due(self, event: Any) -> bool:
        if self.interest.replica is not None and event.replica != self.interest.replica:
            return False
        if self.every is None or self.every == 1:
            return self.every == 1
        if isinstance(event, FREQUENT):
            return self.is_due_at(event.step)
        if isinstance(event, EpochStarted | EpochEnded):
            return event.epoch % self.every == 0
        return isinstance(event, ReplicaEvent) or next(self._occurrences) % self.every == 0

    def call_plain(self, event: object, ctx: object) -> None:
        returned = self.function(event, ctx)
        if returned is not None and inspect.iscoroutine(returned):
            returned.close()
            raise TypeError(
                f"{self.name} returned a coroutine; make it an `async def` that awaits it"
            )


@dataclass(eq=False)
class Registered:
    """A plugin, or a decorated function that stands in for one."""

    name: str
    entry: Plugin | Declared
    handlers: list[Handler]
    key: str = ""
    """Its name in checkpoints, which no other plugin of the run has."""

    @property
    def sync(self) -> str | None:
        return self.entry.sync if isinstance(self.entry, Plugin) else None

    @property
    def shows_weights(self) -> bool:
        return getattr(type(self.entry), "shown_weights", None) not in (None, Plugin.shown_weights)

    def has_a_hook_on(self, kind: type) -> bool:
        hooks = [each for each in self.handlers if each.interest.waits and each.is_ever_due]
        return any(issubclass(kind, each.interest.kinds) for each in hooks)


def check_plugins(entries: Sequence[PluginEntry], replicas: int) -> tuple[PluginEntry, ...]:
    """Find what is wrong now. Names and factories are only resolved when a run starts."""
    if not isinstance(entries, list | tuple):
        raise TypeError(f"{_ENTRIES}; write plugins=[{entries!r}]")
    known = [e for e in entries if not (isinstance(e, str) or _is_factory(e))]
    registered = [_register(entry) for entry in known]
    if len(known) == len(entries):
        _check_together(registered, replicas)
    return tuple(entries)


def register(entries: Sequence[PluginEntry], replicas: int) -> list[Registered]:
    """Call the factories, and check the result. Names must have been loaded."""
    registered = [_register(e() if callable(e) and _is_factory(e) else e) for e in entries]
    _check_together(registered, replicas)
    return registered


def _is_factory(entry: object) -> bool:
    return callable(entry) and not isinstance(entry, Plugin | Declared) and accepts(entry)


def _register(entry: object) -> Registered:
    if isinstance(entry, Declared):
        name = getattr(entry, "__name__", repr(entry.function))
        owner = getattr(entry.function, "__self__", None)
        handlers = [Handler(owner, name, entry.function, each) for each in entry.interests]
        return Registered(name, entry, handlers)
    if isinstance(entry, type) and issubclass(entry, Plugin):
        needed = [n for n, p in signature(entry).parameters.items() if p.default is p.empty]
        raise TypeError(
            f"{entry.__name__} needs arguments; pass an instance, as in "
            f"plugins=[{entry.__name__}({', '.join(needed)})]"
        )
    if not isinstance(entry, Plugin):
        raise TypeError(f"{_ENTRIES}; got {entry!r}")
    lifespan = entry.lifespan
    if is_async(lifespan) or inspect.isasyncgenfunction(lifespan) or not accepts(lifespan, "ctx"):
        raise TypeError(
            f"{entry.name}.lifespan must be an async context manager: write "
            "`@asynccontextmanager` over `async def lifespan(self, ctx)`, and `yield` once"
        )
    handlers = list(_handlers(entry))
    named = [name for name in dir(type(entry)) if name.startswith("on_")]
    if named and not handlers and type(entry).lifespan is Plugin.lifespan:
        raise TypeError(
            f"{entry.name}.{named[0]} would never be called, since a method's name means nothing "
            "here. Decorate it, as with @hook(EpochEnded), and give it (self, event, ctx)"
        )
    return Registered(entry.name, entry, handlers)


def _handlers(plugin: Plugin) -> Iterator[Handler]:
    """In order of definition. An override that is not decorated inherits its base's interests."""
    interests: dict[str, tuple[Interest, ...]] = {}
    for space in [*map(vars, reversed(type(plugin).__mro__)), vars(plugin)]:
        interests |= {k: v.interests for k, v in space.items() if isinstance(v, Declared)}
    for attribute, wanted in interests.items():
        method = getattr(plugin, attribute)
        function = method.function if isinstance(method, Declared) else method
        for interest in wanted:
            yield Handler(plugin, f"{plugin.name}.{attribute}", function, interest)


def _check_together(registered: list[Registered], replicas: int) -> None:
    plugins = [each.entry for each in registered if isinstance(each.entry, Plugin)]
    for index, plugin in enumerate(plugins):
        if any(plugin is other for other in plugins[:index]):
            raise ValueError(f"the same {plugin.name} is in plugins= twice; list it once")
        if plugin.sync not in (None, "lockstep", "independent"):
            raise ValueError(
                f'{plugin.name}.sync must be None, "lockstep" or "independent"; got {plugin.sync!r}'
            )
    syncs = [plugin.name for plugin in plugins if plugin.sync]
    if len(syncs) > 1:
        raise ValueError(f"{' and '.join(syncs)} would each keep the replicas in sync; keep one")
    for sharder in (plugin for plugin in plugins if plugin.shard_plan and replicas > 1):
        for plugin in (each for each in plugins if each.needs_whole_weights):
            raise ValueError(
                f"{plugin.name} needs whole weights, and under {sharder.name} no process has them. "
                f"Leave it out, or use GradientAveraging() in place of {sharder.name}"
            )
    if replicas > 1 and not syncs:
        raise ValueError(
            f"replicas={replicas} needs a sync plugin, or each would train a model of its own. "
            "From asynctrain_plugins, add one to plugins=: GradientAveraging(), "
            "ParameterAveraging(every=10) or ParameterServerHook(ParameterServer())"
        )
    for handler in (handler for each in registered for handler in each.handlers):
        if (handler.interest.replica or 0) >= replicas:
            raise ValueError(
                f"{handler.name} asks for replica={handler.interest.replica}, but the replicas "
                f"are numbered 0 to {replicas - 1}"
            )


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
    def sync(self) -> Registered | None:
        return next((owner for owner in self.members if owner.sync), None)

    @property
    def syncs_independently(self) -> bool:
        """Whether a replica, even a lone one, may be given others' weights at any step."""
        return any(owner.sync == "independent" for owner in self.members)

    @property
    def in_lockstep(self) -> bool:
        """Whether every replica takes every step."""
        return self._replicas == 1 or not self.syncs_independently

    @property
    def shard_plan(self) -> ShardPlan | None:
        plans = (getattr(owner.entry, "shard_plan", None) for owner in self.members)
        return next(filter(None, plans), None)

    @property
    def averages_gradients(self) -> bool:
        """Whether a lock-step sync plugin acts on gradients, so that all replicas step alike."""
        if self.shard_plan is not None or (owner := self.sync) is None:
            return False
        return owner.sync == "lockstep" and owner.has_a_hook_on(GradientsReady)

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for key, plugin in stateful(self.members):
            with blaming(f"{plugin.name}.state_dict"):
                states[key] = plugin.state_dict()
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self.loaded = states
        load_state_dicts(self.members, states)


def stateful(members: list[Registered]) -> Iterator[tuple[str, Plugin]]:
    for owner in members:
        plugin = owner.entry
        if isinstance(plugin, Plugin) and type(plugin).state_dict is not Plugin.state_dict:
            yield owner.key, plugin


def load_state_dicts(members: list[Registered], states: Mapping[str, Any]) -> None:
    """A plugin that the states do not name starts afresh."""
    for key, plugin in stateful(members):
        with blaming(f"{plugin.name}.load_state_dict"):
            if key in states:
                plugin.load_state_dict(states[key])
