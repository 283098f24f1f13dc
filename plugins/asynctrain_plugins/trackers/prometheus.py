"""Showing a run's latest scalars to Prometheus."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from asynctrain import Context, StateError

from .base import Tracker


class Prometheus(Tracker):
    """Adds gauges to a registry, which your program serves. It needs the `prometheus` extra.

    `asynctrain_scalar` has the latest value of each scalar, by the labels `run`, `group` and
    `name`. `asynctrain_step` has the step of each group's latest, and `asynctrain_setting` has the
    settings as labels. A run's last values stay for as long as you keep this plugin.

    Args:
        registry: A `CollectorRegistry`, which many runs may share. By default, the global one.
        run: The label `run`. By default it is a random text, which a resume keeps.
        settings: Further settings of your own.

    Raises:
        TypeError: JSON cannot hold `settings`.
    """

    def __init__(
        self,
        *,
        registry: Any = None,
        run: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(1, settings)
        self._registry, self._run = registry, run
        self._is_live = False
        self._steps: dict[str, int] = {}
        self._scalars: dict[tuple[str, str], float] = {}
        self._settings: dict[str, Any] = {}

    @property
    def run(self) -> str:
        """The label `run`."""
        return self._key if self._run is None else self._run

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        async with self._tracking(ctx, "prometheus_client", "prometheus") as package:
            registry = package.REGISTRY if self._registry is None else self._registry
            if (collector := _collectors.get(registry)) is None:
                collector = _collectors[registry] = _Collector()
                await ctx.run_sync(registry.register, collector)
            if any(other._is_live and other.run == self.run for other in collector.plugins):
                raise StateError(
                    f"another live run has the label run={self.run!r}; give each its own"
                )
            self._steps, self._scalars, self._settings, self._is_live = {}, {}, {}, True
            # A new set, since a scrape may be reading the old.
            collector.plugins = WeakSet([*collector.plugins, self])
            try:
                yield
            finally:
                self._is_live = False

    def _note_settings(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        for collector in list(_collectors.values()):  # An earlier part of this run gives way.
            if self in collector.plugins:
                others = (each for each in collector.plugins if each.run != self.run)
                collector.plugins = WeakSet([*others, self])

    def _note_scalars(self, step: int, group: str, scalars: dict[str, float]) -> None:
        self._steps[group] = step
        self._scalars.update({(group, name): value for name, value in scalars.items()})


class _Collector:
    """A registry takes each metric's name only once, so its runs share this."""

    def __init__(self) -> None:
        self.plugins: WeakSet[Prometheus] = WeakSet()

    def collect(self) -> Iterator[Any]:
        gauge = import_module("prometheus_client.core").GaugeMetricFamily
        scalars = gauge("asynctrain_scalar", "The latest value.", labels=["run", "group", "name"])
        steps = gauge("asynctrain_step", "The step of the latest values.", labels=["run", "group"])
        settings = gauge("asynctrain_setting", "Always 1.", labels=["run", "name", "value"])
        for plugin in {each.run: each for each in list(self.plugins)}.values():
            for labels, value in plugin._scalars.copy().items():
                scalars.add_metric(_as_text(plugin.run, *labels), value)
            for group, step in plugin._steps.copy().items():
                steps.add_metric(_as_text(plugin.run, group), step)
            for setting in plugin._settings.items():
                settings.add_metric(_as_text(plugin.run, *setting), 1)
        yield from (scalars, steps, settings)


def _as_text(*labels: object) -> list[str]:
    """A file's name may hold half of a character, which would fail the whole scrape."""
    return [str(label).encode(errors="replace").decode() for label in labels]


_collectors: WeakKeyDictionary[Any, _Collector] = WeakKeyDictionary()
