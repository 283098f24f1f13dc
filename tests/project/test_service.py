"""examples/service, under a real uvicorn and in a real browser."""

import asyncio
import dataclasses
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
                yield client
        finally:
            process.send_signal(ending)
            said = process.stderr.read()
    assert "Application shutdown complete" in said and "Traceback" not in said, said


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
        assert status["step"] >= paused["step"] + waiting // 32 > paused["step"]
        answer = client.post("/predict", json=SAMPLE).json()
        assert answer["step"] == status["versions"][-1]["step"] >= served["step"] > 0
        assert status["lr"] == 0.002
    assert [name[:4] for name in names_in(tmp_path)] == ["step", "step", "vers"]
    kept = sorted(each["name"] for each in status["versions"])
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
        json = {"Content-Type": "application/json"}
        nan = b'{"samples": [{"label": 1, "pixels": [%s NaN]}]}' % (b"0," * 63)
        for status, request in [
            (413, {"content": b" " * (2**20 + 1)}),
            (413, {"content": iter([b"{}"])}),
            (422, {"content": b"{", "headers": json}),
            (422, {"content": nan, "headers": json}),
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
            for rate, shown, text in (("7", "#error", "less than"), ("0.004", "#lr", "0.004")):
                await page.get_by_label("New rate").fill(rate)
                await page.get_by_role("button", name="Set rate").click()
                await expect(page.locator(shown)).to_contain_text(text)
            await expect(page.locator("#step")).to_have_text("0")
            await page.get_by_role("button", name="Resume").click()
            await expect(page.locator("#curve")).to_have_attribute(
                "points", re.compile(r"^\S+ \S+ \S+$")
            )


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
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with app.router.lifespan_context(app), client:
        await client.post("/samples", json={"samples": [SAMPLE]})
        await asyncio.gather(app.state.run.wait_for_step(1), return_exceptions=True)
        health = await client.get("/health")
        assert health.status_code == 503 and "Boom('why')" in health.text
        assert (await client.post("/samples", json={"samples": [SAMPLE]})).status_code == 503
        assert (await client.post("/predict", json=SAMPLE)).json()["step"] == 0
