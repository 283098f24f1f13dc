"""The public names, the command, and samples of the examples that the slow tests install."""

import runpy
import sys

import pytest
import reference
from helpers import ROOT

from asynctrain.cli import main


def test_the_public_names_and_signatures_are_those_of_the_reference():
    """Programs depend on them. After an addition, run `python tests/reference.py`."""
    assert reference.render() == reference.PAGE.read_text()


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
