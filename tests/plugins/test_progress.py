import io
import re

import pytest
from helpers import Boom, scalar_recipe, stream, values

from asynctrain import Orchestrator, Partitions, PostUpdate
from asynctrain.testing import Fail, tiny_data, tiny_recipe
from asynctrain_plugins import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _an_ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


async def test_off_a_terminal_it_writes_plain_lines():
    file = io.StringIO()
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Progress(file=file)])
    await orchestrator.fit(values(1, 1), values(1), epochs=2)
    lines = file.getvalue().splitlines()
    assert re.fullmatch(
        r"epoch 1/2  step 2/4  loss -0.5  [\d.]+ steps/s  \d:\d\d:\d\d left", lines[0]
    )
    assert lines[-2] == "validation at step 4  loss -4"
    assert re.fullmatch(r"finished at step 4 after [\d.]+ s: the data ended", lines[-1])


async def test_a_stream_has_no_total_and_no_time_left():
    file = io.StringIO()
    await Orchestrator(scalar_recipe(), plugins=[Progress(file=file)]).fit(stream(values(1)))
    assert re.match(r"epoch 1/1  step 1  loss 0  [\d.]+ steps/s\n", file.getvalue())


async def test_on_a_terminal_it_draws_a_bar_and_gives_the_cursor_back_after_a_failure():
    file = Terminal()
    plugins = [Progress(file=file), Fail(PostUpdate, Boom("[red]as typed"), step=3)]
    with pytest.raises(Boom):
        await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1, 1, 1, 1))
    shown = file.getvalue()
    assert all(part in shown for part in ("━", "step 3/4", "loss", "steps/s", "left"))
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    assert "failed at step 3" in shown and "[red]as typed" in shown


@pytest.mark.parametrize("screen", [io.StringIO, Terminal])
async def test_it_shows_the_parts_being_loaded(screen, monkeypatch):
    monkeypatch.setattr("asynctrain_plugins.screen._BAR_SECONDS", 0)
    monkeypatch.setattr("asynctrain_plugins.screen._LINE_SECONDS", 0)
    file, parts = screen(), Partitions(tiny_data(3), load=tuple, batch_size=8)
    await Orchestrator(tiny_recipe(), plugins=[Progress(file=file)]).fit(parts)
    assert re.search(
        r"loading training data  part 2/3.*training data ready after [\d.]+ s  parts 3  rows 24\n"
        r".*step 3/3",
        file.getvalue(),
        re.DOTALL,
    )


async def test_only_the_first_window_is_announced():
    file, parts = io.StringIO(), Partitions(tiny_data(4), load=tuple, batch_size=8, window=2)
    await Orchestrator(tiny_recipe(), plugins=[Progress(file=file)]).fit(parts, epochs=2)
    assert re.findall(r"(.*) ready after", file.getvalue()) == ["training window 1"]
