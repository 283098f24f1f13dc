"""One check of the behaviour that every plugin must have."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..batch import leaves_of, map_tensors
from ..engine.lifecycle import Result
from ..errors import accepts
from ..events.context import Context
from ..events.plugin import Plugin, hook
from ..events.types import PostUpdate, RunEnding, StepEnded
from ..orchestrator import Orchestrator
from ..runtime.executor import run_once
from ..runtime.logs import get_logger
from ..training.recipe import Recipe
from ..validation.scorer import Validation
from .leaks import no_leaks
from .plugins import Fail
from .tiny import tiny_data, tiny_recipe

_EPOCHS, _BREAK_AT = 3, 5


class _Scripted(Exception):
    pass


async def check_plugin(
    make: Callable[[Path], Any],
    *,
    replicas: int = 1,
    recipe: Recipe | None = None,
    data: Sequence[Any] | None = None,
    compare_state: bool = True,
) -> None:
    """Check that a plugin behaves correctly when a run finishes, stops, resumes and fails.

    No run may leak a thread, task, process or file descriptor, and no observer may raise. A resumed
    run must end with the same weights and `state_dict()` as an uninterrupted one. The runs last
    three epochs, and the plugin must let them reach step 5. A hook that none of them calls gets a
    warning.

    Args:
        make: A function that takes a folder to write in, and returns a new plugin or a list of
            them. The folder is empty, except that the resumed run gets the stopped run's.
        replicas: The number of replicas. Use 2 for a sync plugin.
        recipe: What to train. Defaults to `tiny_recipe()`.
        data: The batches of one epoch. Defaults to four for each replica, from `tiny_data`.
        compare_state: Whether to compare the plugins' `state_dict()` after the resume.

    Raises:
        AssertionError: The plugin broke one of these rules.
    """
    if not (callable(make) and accepts(make, Path())):
        raise TypeError(
            "make is called with a folder: write check_plugin(lambda folder: MyPlugin())"
        )
    batches = list(data or tiny_data(4 * replicas))
    calls: dict[str, bool] = {}
    root = Path(await run_once(tempfile.mkdtemp))

    async def fit(name: str, *extra: Any, resume: bool = False) -> tuple[Result, list[Any]]:
        await run_once(lambda: (root / name).mkdir(exist_ok=True))
        made = make(root / name)
        plugins = list(made) if isinstance(made, list | tuple) else [made]
        orchestrator = Orchestrator(
            recipe or tiny_recipe(), replicas=replicas, seed=0, plugins=[*plugins, *extra]
        )
        async with orchestrator.open_run(
            batches,
            Validation(batches[:2], every=2, background=False),
            epochs=_EPOCHS,
            resume_from=root / "saved" if resume else None,
        ) as run:
            result = await run.wait()
        for hook_name, was_called in run._bus.hooks.were_called().items():
            calls[hook_name] = calls.get(hook_name, False) or was_called
        if faults := run._bus.observer_faults:
            raise AssertionError(f"in the {name} run, {'; '.join(faults)}")
        return result, [plugin for plugin in plugins if isinstance(plugin, Plugin)]

    @hook(StepEnded, every=_BREAK_AT)
    async def stop(event: StepEnded, ctx: Context) -> None:
        ctx.stop()

    @hook(RunEnding)
    async def save(event: RunEnding, ctx: Context) -> None:
        await ctx.save(root / "saved")

    try:
        async with no_leaks():
            whole, whole_plugins = await fit("unbroken")
            stopped, _ = await fit("stopped", stop, save)
            if (stopped.reason, stopped.steps) != ("stopped", _BREAK_AT):
                raise AssertionError(f"a stop at step {_BREAK_AT} gave {stopped}")
            resumed, resumed_plugins = await fit("stopped", resume=True)
            try:
                await fit("failed", Fail(PostUpdate, _Scripted(), step=_BREAK_AT))
            except _Scripted:
                pass
            else:
                raise AssertionError("the run's failure did not arrive")
    finally:
        await run_once(shutil.rmtree, root)

    for name in (name for name, was_called in calls.items() if not was_called):
        get_logger().warning(
            f"check_plugin never called {name}, so it has not checked it. Its runs have "
            f"{whole.steps} steps: lower every=, pass longer data=, or test that hook on its own"
        )
    pairs = {"the weights": (whole.model.state_dict, resumed.model.state_dict)}
    for one, other in zip(whole_plugins, resumed_plugins, strict=True):
        if compare_state:
            pairs[f"{one.name}.state_dict()"] = (one.state_dict, other.state_dict)
    for name, (expected, got) in pairs.items():
        if not await run_once(_same, expected, got):
            raise AssertionError(
                f"after a resume, {name} differed from an unbroken run's. Keep whatever the "
                "plugin remembers in state_dict() and load_state_dict(), or in ctx.state"
            )


def _same(one: Callable[[], Any], other: Callable[[], Any]) -> bool:
    def text(state: Any) -> list[str]:  # Compare as text, so that NaN equals NaN.
        return [
            repr(leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf)
            for leaf in leaves_of(map_tensors(state))
        ]

    return text(one()) == text(other())
