"""The public names, the command, and samples of the examples that the slow tests install."""

import ast
import re
import runpy
import sys

import pytest
import surface
from helpers import ROOT

from asynctrain.cli import main


def test_the_public_names_and_signatures_are_as_they_were():
    """Programs depend on them. After an addition, run `python tests/surface.py`."""
    assert surface.render() == surface.PIN.read_text()


def test_private_names_of_torch_are_used_only_in_torch_compat():
    """Its `_foreach_` operators are documented, whatever their names."""

    def private_names(path):
        for node in ast.walk(ast.parse(path.read_text())):
            name = getattr(node, "attr", None) or getattr(node, "module", None)
            name = node.name if isinstance(node, ast.alias) else name
            if isinstance(node, ast.Call) and re.fullmatch("...attr", ast.unparse(node.func)):
                name = getattr(node.args[1], "value", None) if node.args[1:] else None
            if isinstance(name, str):
                yield from (part for part in name.split(".") if re.fullmatch(r"_[^\W_]\w*", part))

    sources = [*ROOT.glob("asynctrain/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    sources.remove(ROOT / "asynctrain/torch_compat.py")
    text = "\n".join(path.read_text() for path in sources)
    ours = set(re.findall(r"(?:self\.|def |class |^ *)(_\w+)", text, re.MULTILINE))
    pythons = {"_asdict", "_atomic_types", "_deepcopy_dispatch", "_fields", "_getframe", "_replace"}
    others = {"_DYNAMIC_CLASS_TRACKER_BY_ID", "_update_count"}  # cloudpickle's and torchmetrics'.
    gloos = {"_Options", "_devices", "_threads", "_timeout"}  # A plugin cannot import torch_compat.
    used = {name for path in sources for name in private_names(path)}
    unknown = used - ours - pythons - others - gloos
    assert not [name for name in unknown if not name.startswith("_foreach_")]


@pytest.mark.parametrize("command", ["", "perf", "inspect", "plugins", "serve"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: asynctrain {command}")


@pytest.mark.parametrize("body", ["import not_installed", "raise SystemExit('\\x1b[2J')", "def"])
def test_a_plugin_that_fails_to_load_is_reported_among_the_rest(
    body, tmp_path, monkeypatch, capsys
):
    (about := tmp_path / "broken-2.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 2.0\n")
    (about / "entry_points.txt").write_text("[asynctrain.plugins]\nbad = broken:Plugin\n")
    (tmp_path / "broken.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["plugins"]) == 0
    first, *rest = capsys.readouterr().out.splitlines()
    assert first.split()[:4] == ["bad", "broken", "2.0", "FAILED"] and first.isprintable()
    assert any(line.startswith("timeline") for line in rest) and "FAILED" not in "".join(rest)


async def test_the_example_that_is_fed_by_hand_learns(capsys):
    await runpy.run_path(str(ROOT / "examples/by_hand.py"))["main"]()
    assert float(capsys.readouterr().out.split()[-1]) > 0.97


def test_an_example_without_its_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[transformers\]"'):
        runpy.run_path(str(ROOT / "examples/finetune.py"))
