"""How figures get into the manual. Nothing is timed here."""

import importlib
import re

import pytest
from helpers import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        ({"at_most": 3}, "At most 3: met"),
        ({"at_most": 2}, "At most 2: within the spread"),
        ({"at_most": 1.9}, "At most 1.9: **missed**"),
        ({"at_least": 4}, "At least 4: within the spread"),
        ({"at_least": 4.1}, "At least 4.1: **missed**"),
    ],
)
def test_a_row_says_how_its_target_fared(script, capsys, target, verdict):
    script("common").report("It", [5, 1, 4, 2, 3], **target)
    assert capsys.readouterr().out == f"| It | 3.00 | 2.00 to 4.00 | 5 | {verdict} |\n"


def test_the_manual_has_every_scripts_figures_with_its_present_method(script, monkeypatch):
    run = script("run")
    written = re.split(f"{run.START}|{run.END}", run.PAGE.read_text())[1]
    monkeypatch.setattr(run, "machine", lambda: written.partition("\n\n")[0] + "\n")
    assert list(rows := run.read(written)) == run.SCRIPTS
    assert run.render(rows) == written
