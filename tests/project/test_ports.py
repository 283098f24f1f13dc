"""Two scripts for Lightning, and their ports."""

import ast
import os
import sqlite3
from contextlib import closing

import pytest
from helpers import ROOT, python

PORTS = ROOT / "tests/ports"


def pair(name):
    return PORTS / f"{name}_lightning.py", PORTS / f"{name}.py"


@pytest.mark.parametrize("name", ["classifier", "gan"])
def test_a_port_has_no_more_lines(name):
    theirs, ours = (len(script.read_text().splitlines()) for script in pair(name))
    assert ours <= theirs


def test_the_manual_shows_the_classifiers_as_they_are():
    page = (ROOT / "docs/coming-from.md").read_text()
    assert all(script.read_text() in page for script in pair("classifier"))


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("name", "tracked"), [("classifier", "noisy/f1"), ("gan", "generator/loss")]
)
def test_a_port_gives_the_same_scores_and_tracks_and_saves_them(name, tracked, tmp_path):
    scores = []
    for script in pair(name):
        (folder := tmp_path / script.stem).mkdir()
        quiet = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "CUDA_VISIBLE_DEVICES": ""}
        done = python(script, cwd=folder, env=quiet, timeout=140)
        assert done.returncode == 0, done.stderr
        scores.append(ast.literal_eval(done.stdout[done.stdout.rindex("{") :]))
        with closing(sqlite3.connect(folder / "runs.db")) as runs:
            assert any(key.endswith(tracked) for (key,) in runs.execute("select key from metrics"))
        assert list(folder.rglob("checkpoints/*"))
    print(scores)
    theirs, ours = scores
    assert ours == pytest.approx(
        {key: theirs[key] for key in theirs if key != "train/loss"}, abs=1e-6
    )
