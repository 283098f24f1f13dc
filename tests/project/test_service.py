"""examples/service, under a real uvicorn and in a real browser."""

import asyncio
import dataclasses
import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx
import pytest
from children import forked_script
from helpers import ROOT, Boom, names_in
from playwright.async_api import async_playwright, expect

from asynctrain import list_checkpoints
from asynctrain.testing import failing

SERVICE = ROOT / "examples" / "service"
SAMPLE = {"pixels": [1.0] * 64, "label": 3}


@contextmanager
def service(folder, *options, ending=signal.SIGTERM):
    command = [sys.executable, SERVICE, "--port", "0", "--checkpoints", folder, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            said = ""
            while not (found := re.search(r"running on (http://\S+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            assert found[1].startswith("http://127.0.0.1:")
            with httpx.Client(base_url=found[1], trust_env=False, timeout=30) as client:
                client.process = process
                yield client
        finally:
            process.send_signal(ending)
            said = process.stderr.read()
    is_killed = ending == signal.SIGKILL
    assert is_killed or ("Application shutdown complete" in said and "Traceback" not in said), said


@pytest.mark.sampled(2)
def test_it_learns_serves_saves_on_shutdown_and_resumes(isolation, tmp_path):
    with service(tmp_path, "--isolation", isolation, "--capacity", "1024", "--keep", "2") as client:
        assert client.post("/predict", json=SAMPLE).json()["step"] == 0
        sent = forked_script(SERVICE / "send_digits.py", "--url", str(client.base_url))
        assert int(re.match(r"(\d+) of 200 right", sent.stdout)[1]) >= 180, sent
        assert client.post("/rate", json={"lr": 0.002}).status_code == 200
        paused = client.post("/pause").json()
        assert paused["state"] == "paused"
        served = client.post("/predict", json=SAMPLE).json()
        assert len(client.get("/status").json()["versions"]) == 2
        answers = [client.post("/samples", json={"samples": [SAMPLE] * 256}) for _ in range(5)]
        assert answers[-1].status_code == 429 and answers[-1].headers["Retry-After"] == "1"
        waiting = sum(answer.json().get("accepted", 0) for answer in answers)
    with service(tmp_path, ending=signal.SIGINT) as client:
        status = client.get("/status").json()
        assert status.items() >= (paused | {"lr": 0.002}).items()
        answer = client.post("/predict", json=SAMPLE).json()
        assert answer["step"] == status["versions"][-1]["step"] >= served["step"] > 0
        assert status["queued"] >= waiting and client.post("/resume").status_code == 200
    assert [name[:4] for name in names_in(tmp_path)] == ["step", "step", "vers"]
    assert list_checkpoints(tmp_path)[-1].step >= paused["step"] + waiting // 32 > paused["step"]
    index = json.loads((tmp_path / "versions" / "index.json").read_text())
    kept = sorted(name for name, *_ in index["passed"])
    assert [name for name in names_in(tmp_path / "versions") if name[:4] in "best step"] == kept


@asynccontextmanager
async def open_the_page(client):
    async with async_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        assert chromium, "install Chromium, or run `make test`"
        browser = await playwright.chromium.launch(executable_path=chromium)
        page, requested, errors = await browser.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(str(client.base_url))
        yield page
        await browser.close()
    assert not errors and all(url.startswith(str(client.base_url)) for url in requested)


async def test_bad_requests_do_no_harm_and_the_page_steers_the_run(tmp_path):
    with service(tmp_path) as client:
        as_json = {"Content-Type": "application/json"}
        nan = b'{"samples": [{"label": 1, "pixels": [%s NaN]}]}' % (b"0," * 63)
        for status, request in [
            (413, {"content": b" " * (2**20 + 1)}),
            (413, {"content": iter([b"{}"])}),
            (422, {"content": b"{", "headers": as_json}),
            (422, {"content": nan, "headers": as_json}),
            (422, {"json": {"samples": [SAMPLE, SAMPLE | {"label": 10}]}}),
            (422, {"json": {"samples": [SAMPLE | {"pixels": [1]}]}}),
            (422, {"json": {"samples": [SAMPLE] * 257}}),
            (403, {"json": {"samples": [SAMPLE]}, "headers": {"Origin": "http://127.0.0.1:1"}}),
            (403, {"json": {"samples": [SAMPLE]}, "headers": {"Host": "other.invalid"}}),
        ]:
            assert client.post("/samples", **request).status_code == status
        assert client.get("/health").json() == {"state": "running", "step": 0}

        async with open_the_page(client) as page:
            await page.get_by_role("button", name="Pause").click()
            await expect(page.locator("#state")).to_have_text("paused")
            client.post("/samples", json={"samples": [SAMPLE] * 96})
            for rate, shown, text in [
                ("7", "#error", "less than"),
                ("1,000", "#error", "as a number"),
                ("0,004", "#lr", "0.004"),
            ]:
                await page.get_by_label("New rate").fill(rate)
                await page.get_by_role("button", name="Set rate").click()
                await expect(page.locator(shown)).to_contain_text(text)
            await expect(page.locator("#error")).to_be_empty()
            await expect(page.locator("#step")).to_have_text("0")
            await page.get_by_role("button", name="Resume").click()
            await expect(page.locator("#curve")).to_have_attribute(
                "points", re.compile(r"^\S+ \S+ \S+$")
            )

            client.process.send_signal(signal.SIGSTOP)
            try:
                await expect(page.locator("#state")).to_have_text("no answer", timeout=20_000)
            finally:
                client.process.send_signal(signal.SIGCONT)
            await expect(page.locator("#state")).to_have_text("running")
            await expect(page.locator("#messages")).to_have_text("")

            await rows_stay_under_the_pointer(page, client.get("/status").json())
            await page.route(
                "**/status", lambda route: route.fulfill(status=500, body="<b>why</b>")
            )
            await expect(page.locator("#trouble")).to_have_text(
                "The service answered 500: <b>why</b>"
            )


async def rows_stay_under_the_pointer(page, status):
    """The page is given a status of the test's making, so that versions come when it says."""

    def add_a_version(step):
        status["versions"].append({"name": f"v{step}", "step": step, "accuracy": 0.5})
        status["step"] = step

    status |= {"versions": [], "ahead": ["v1"], "failure": "training has failed: Boom"}
    add_a_version(1)
    await page.route("**/status", lambda route: route.fulfill(json=status))
    await expect(page.locator("#trouble")).to_have_text(status["failure"])
    await expect(page.locator("#ahead")).to_contain_text("after the last checkpoint")
    await page.get_by_role("button", name="Roll back").hover()
    add_a_version(2)
    await expect(page.locator("#step")).to_have_text("2")
    async with page.expect_request("**/rollback") as request:
        await page.mouse.down()
        await page.mouse.up()
    assert (await request.value).post_data_json == {"version": "v1"}
    await page.mouse.move(0, 0)
    await expect(page.get_by_role("button", name="Roll back")).to_have_count(2)


@pytest.mark.slow
def test_after_a_kill_the_versions_that_are_ahead_of_the_step_are_named(tmp_path):
    with service(tmp_path, ending=signal.SIGKILL) as client:
        while client.post("/predict", json=SAMPLE).json()["step"] == 0:
            client.post("/rate", json={"lr": 1e-9})
            client.post("/samples", json={"samples": [SAMPLE]})
        while len(json.loads((tmp_path / "versions" / "index.json").read_text())["passed"]) < 2:
            client.get("/health")
    for checkpoint in list_checkpoints(tmp_path):  # As if the first had not been due yet.
        checkpoint.delete()
    with service(tmp_path) as client:
        status = client.get("/status").json()
        assert status["ahead"] == [each["name"] for each in status["versions"][1:]] != []


@pytest.mark.slow
async def test_only_good_versions_are_served_and_the_page_rolls_back(tmp_path):
    def predict():
        return client.post("/predict", json=SAMPLE).json()

    # A version passes every second, so with fewer a slow machine would lose the first.
    with service(tmp_path, "--keep", "1000") as client:
        async with open_the_page(client) as page:
            untrained, serving = predict(), page.get_by_role("row").filter(has_text="serving")
            forked_script(SERVICE / "send_digits.py", "--url", str(client.base_url))
            await expect(serving).to_contain_text(re.compile(r"9\d\.\d%"))
            await expect(page.locator("#traffic")).to_contain_text("201 predictions")
            assert client.get("/status").json()["passes"] < 201

            client.post("/pause")
            good = predict()
            client.post("/rate", json={"lr": 1.0})
            client.post("/samples", json={"samples": [SAMPLE] * 256})
            client.post("/resume")
            await expect(page.locator("#refused")).to_contain_text("not served", timeout=30_000)
            assert predict() == good != untrained

            await page.get_by_role("button", name="Roll back").last.click()
            await expect(serving.get_by_role("cell").first).to_have_text("0")
            assert predict() == untrained
            assert client.post("/rollback", json={"version": "../x"}).status_code == 404

            samples = [SAMPLE, SAMPLE | {"label": 10}, "<b>", SAMPLE]
            answers = client.post("/learn", json={"samples": samples}).json()["samples"]
            assert [each["outcome"] for each in answers] == ["saved", *["rejected"] * 2, "saved"]
            assert "label" in answers[1]["why"] and answers[0]["step"] > good["step"]
            await expect(page.locator("#rejected")).to_have_text("2")
    with service(tmp_path) as client:
        assert predict() == untrained


async def test_the_health_route_fails_when_training_has(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SERVICE)
    from app import RECIPE, make_app

    recipe = dataclasses.replace(RECIPE, loss=failing(RECIPE.loss, Boom("why"), call=2))
    app = make_app(tmp_path, recipe=recipe)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    async with app.router.lifespan_context(app), client:
        await client.post("/samples", json={"samples": [SAMPLE]})
        await asyncio.gather(app.state.run.wait_for_step(1), return_exceptions=True)
        health = await client.get("/health")
        assert health.status_code == 503 and "Boom('why')" in health.text
        assert "Boom('why')" in (await client.get("/status")).json()["failure"]
        assert (await client.post("/samples", json={"samples": [SAMPLE]})).status_code == 503
        assert (await client.post("/predict", json=SAMPLE)).json()["step"] == 0
        app.state.predictor = None
        assert "TypeError" in (await client.post("/predict", json=SAMPLE)).json()["detail"]
