"""The manual's programs and the examples run as written."""

import importlib
import re
import subprocess
from pathlib import Path

import pytest
import surface
from children import forked_script
from helpers import ROOT, last_number, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, tmp_path):
    (script := tmp_path / "block.py").write_text(BLOCKS[name])
    if "def test_" in BLOCKS[name]:
        done = forked_script(Path(pytest.__file__).with_name("__main__.py"), script, cwd=tmp_path)
    elif name == "README-0":  # One of them starts as a user's program does.
        done = python("-W", "error", script, cwd=tmp_path)
    else:
        done = forked_script(script, cwd=tmp_path, strict=True)
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr
    if name == "README-0":
        assert last_number(done) > 0.9


def test_links_lead_somewhere():
    for page in PAGES:
        for name, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not heading or heading in anchors(target), f"{page.name} links to #{heading}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.slow
def test_the_reference_has_every_public_name(tmp_path):
    made = subprocess.run(["make", "-C", ROOT, "reference", f"OUT={tmp_path}"], capture_output=True)
    assert made.returncode == 0, made.stderr
    for module in map(importlib.import_module, surface.MODULES):
        page = (tmp_path / f"{module.__name__.replace('.', '/')}.html").read_text()
        assert [name for name in module.__all__ if f'id="{name}"' not in page] == []
        assert module.__name__ != "asynctrain" or 'id="Run.predict"' in page


def test_digits():
    done = forked_script(ROOT / "examples/digits.py")
    assert last_number(done) >= 0.95 and "epoch 30/30" in done.stderr


def test_the_federated_model_beats_each_sites_own():
    done = forked_script(ROOT / "examples/federated.py")
    *alone, shared = map(float, re.findall(r"accuracy (\d\.\d+)", done.stdout))
    assert len(alone) == 3 and shared > max(alone) + 0.1, done.stdout + done.stderr


def test_fashion_mnist_says_how_to_get_its_data(tmp_path):
    done = forked_script(ROOT / "examples/fashion_mnist.py", "--data", tmp_path)
    assert done.returncode == 1 and "apt-get install dataset-fashion-mnist" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("model", "target"), [("mlp", 0.84), ("cnn", 0.91)])
def test_fashion_mnist(model, target):
    done = python(ROOT / "examples/fashion_mnist.py", "--model", model, timeout=880)
    print(done.stdout)
    assert last_number(done) >= target


@pytest.mark.parametrize("steps", [60, pytest.param(4000, marks=pytest.mark.slow)])
def test_the_gan_draws_digits(steps, tmp_path):
    done = forked_script(ROOT / "examples/gan.py", "--steps", str(steps), cwd=tmp_path)
    recognised = last_number(done)
    assert (tmp_path / "gan.png").read_bytes().startswith(b"\x89PNG")
    assert "critic/loss" in done.stderr and (steps == 60 or recognised >= 0.85)
