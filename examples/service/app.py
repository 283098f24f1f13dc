"""A service that learns digits from the samples it is sent, and predicts from the same model."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from guards import Guards
from pydantic import BaseModel, Field, ValidationError
from sklearn.datasets import load_digits
from torch import Tensor, nn
from versions import SaveScored, Versions

from asynctrain import (
    Context,
    Inbox,
    Orchestrator,
    Overloaded,
    PostUpdate,
    Recipe,
    StateError,
    Ticket,
    TrainerStarted,
    Validation,
    accuracy,
    observer,
    supervised,
)
from asynctrain_plugins import Checkpointer

SAVE_EVERY, VALIDATE_EVERY = timedelta(seconds=5), timedelta(seconds=1)
MAX_SAMPLES = 256

Image = Annotated[
    list[Annotated[float, Field(ge=0, le=16, strict=True)]], Field(min_length=64, max_length=64)
]


class Sample(BaseModel):
    pixels: Image
    label: int = Field(ge=0, le=9, strict=True)


class Samples(BaseModel):
    samples: list[Sample] = Field(min_length=1, max_length=MAX_SAMPLES)


class UncheckedSamples(BaseModel):
    samples: list[Any] = Field(min_length=1, max_length=MAX_SAMPLES)


class Rollback(BaseModel):
    version: str


class Question(BaseModel):
    pixels: Image


class Rate(BaseModel):
    lr: float = Field(gt=0, le=1, strict=True)


RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
    loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    clip_norm=5.0,
)


def collate(samples: list[tuple[list[float], int]]) -> tuple[Tensor, Tensor]:
    pixels, labels = zip(*samples, strict=True)
    return torch.tensor(pixels) / 16, torch.tensor(labels)


def held_out_digits() -> list[tuple[Tensor, Tensor]]:
    """A ninth of scikit-learn's digits, which send_digits.py leaves out."""
    pixels, labels = (array[4::9].tolist() for array in load_digits(return_X_y=True))
    return [collate(list(zip(pixels, labels, strict=True)))]


def describe(error: ValidationError | RequestValidationError) -> str:
    """Not the default, which echoes the input and so fails on a NaN."""
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])


def make_app(
    folder: Path,
    *,
    isolation: Literal["thread", "process"] = "thread",
    capacity: int = 4096,
    keep: int = 10,
    hosts: list[str] | None = None,
    recipe: Recipe = RECIPE,
) -> FastAPI:
    inbox = Inbox(batch_size=32, max_wait=0, capacity=capacity, collate=collate)
    version_folder = folder.absolute() / "versions"
    versions, held_out = Versions(version_folder, recipe, keep), held_out_digits()
    curve: deque[tuple[int, float]] = deque(maxlen=500)
    accepted: deque[tuple[list[float], int]] = deque(maxlen=capacity)
    pause_file = folder.absolute() / "paused.json"
    shown: dict[str, Any] = {"lr": None, "rejected": 0, "why": None, "predictions": 0, "passes": 0}

    def split(scores: Tensor) -> list[list[float]]:
        """On the predictor's thread, once for all the requests that have shared a pass."""
        shown["passes"] += 1
        return scores.softmax(1).tolist()

    def put(sample: tuple[list[float], int]) -> Ticket:
        accepted.append(sample)
        return inbox.put_nowait(sample)

    def keep_the_queue(samples: list[tuple[list[float], int]]) -> None:
        (new := pause_file.with_suffix(".new")).write_text(json.dumps(samples))
        new.replace(pause_file)

    @observer(TrainerStarted, PostUpdate)
    async def watch(event: TrainerStarted | PostUpdate, ctx: Context) -> None:
        if isinstance(event, TrainerStarted):
            shown["lr"] = ctx.learning_rate
        elif not event.skipped:
            curve.append((event.step, event.loss))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        saver = Checkpointer(folder, every=SAVE_EVERY)
        plugins = [saver, SaveScored(version_folder), versions, watch]
        orchestrator = Orchestrator(recipe, plugins=plugins, isolation=isolation)
        validation = Validation(held_out, every=VALIDATE_EVERY)
        async with orchestrator.open_run(inbox, validation, resume_from=folder, paused=True) as run:
            app.state.run, app.state.predictor = run, run.predictor(split=split)
            await versions.start(run, app.state.predictor, held_out)
            if await asyncio.to_thread(pause_file.exists):  # It was shut down while paused.
                for pixels, label in json.loads(await asyncio.to_thread(pause_file.read_bytes)):
                    put((pixels, label))
            else:
                await run.resume()
            first_step = run.step
            yield
            # What was accepted is kept or learned. The run saves however it ends.
            if run.state == "paused":
                await asyncio.to_thread(
                    keep_the_queue, list(accepted)[len(accepted) - inbox.waiting :]
                )
            elif run.state != "failed" and (inbox.waiting or run.step > first_step):
                inbox.close()
                await run.wait()

    app = FastAPI(title="asynctrain service", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guards, max_bytes=2**20, hosts=hosts)

    def live_run() -> Any:
        if (state := app.state.run.state) not in ("running", "paused"):
            raise HTTPException(503, f"training is {state}; see /health")
        return app.state.run

    async def failure() -> str | None:
        if app.state.run.state != "failed":
            return None
        (error,) = await asyncio.gather(app.state.run.wait(), return_exceptions=True)
        return f"training has failed: {error!r}"

    def check_room(count: int) -> None:
        live_run()
        if inbox.waiting + count > capacity:
            raise HTTPException(429, "the queue is full; send these again", {"Retry-After": "1"})

    def reject(why: str) -> dict[str, Any]:
        shown["rejected"], shown["why"] = shown["rejected"] + 1, why
        return {"outcome": "rejected", "why": why}

    async def outcome_of(entry: Ticket | ValidationError) -> dict[str, Any]:
        if isinstance(entry, ValidationError):
            return reject(describe(entry))
        try:
            async with asyncio.timeout(2 * SAVE_EVERY.total_seconds()):
                await entry.saved()
        except TimeoutError:  # Training is paused, or far behind.
            return {"outcome": "waiting"}
        except Exception as error:
            is_blameless = isinstance(error, StateError) or app.state.run.state == "failed"
            return {"outcome": "lost", "why": str(error)} if is_blameless else reject(str(error))
        return {"outcome": "saved", "step": await entry.trained()}

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": describe(error)}, 422)

    @app.exception_handler(Overloaded)
    async def overloaded(request: Request, error: Overloaded) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 429, {"Retry-After": "1"})

    @app.exception_handler(StateError)
    async def too_late(request: Request, error: StateError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    @app.exception_handler(Exception)
    async def broken(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": f"the service raised {error!r}"}, 500)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("index.html"))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        run = app.state.run
        if why := await failure():
            raise HTTPException(503, why)
        return {"state": live_run().state, "step": run.step}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        run = app.state.run
        return {
            "state": run.state,
            "failure": await failure(),
            "step": run.step,
            "queued": inbox.waiting,
            **shown,
            "loss": curve,
            "versions": [each._asdict() for each in versions.passed],
            "ahead": versions.ahead,
            "served": versions.served.name,
            "refused": versions.refused and versions.refused._asdict(),
        }

    @app.post("/samples", status_code=202)
    async def accept(body: Samples) -> dict[str, int]:
        """Take all of these samples or none, and answer at once."""
        check_room(len(body.samples))
        for sample in body.samples:
            put((sample.pixels, sample.label))
        return {"accepted": len(body.samples), "queued": inbox.waiting}

    @app.post("/learn")
    async def learn(body: UncheckedSamples) -> dict[str, Any]:
        """Answer for each sample by itself, once the good ones are in a checkpoint."""
        check_room(len(body.samples))
        entries: list[Ticket | ValidationError] = []
        for each in body.samples:
            try:
                sample = Sample.model_validate(each)
            except ValidationError as error:
                entries.append(error)
            else:
                entries.append(put((sample.pixels, sample.label)))
        outcomes = await asyncio.gather(*map(outcome_of, entries))
        if all(each["outcome"] == "saved" for each in outcomes):
            shown["why"] = None
        return {"samples": outcomes}

    @app.post("/predict")
    async def predict(body: Question) -> dict[str, Any]:
        """The version is pinned, so this answers even if training has failed."""
        pixels = torch.from_numpy(np.array([body.pixels], np.float32) / 16)
        answer = await app.state.predictor(pixels)
        chances, shown["predictions"] = answer.output, shown["predictions"] + 1
        return {"label": chances.index(max(chances)), "chances": chances, "step": answer.step}

    @app.post("/rollback")
    async def roll_back(body: Rollback) -> dict[str, Any]:
        live_run()
        try:
            await versions.roll_back(body.version)
        except KeyError:
            raise HTTPException(404, "there is no such version; /status lists them") from None
        return versions.served._asdict()

    @app.post("/pause")
    async def pause() -> dict[str, Any]:
        await live_run().pause()
        return await health()

    @app.post("/resume")
    async def resume() -> dict[str, Any]:
        await live_run().resume()
        await asyncio.to_thread(pause_file.unlink, missing_ok=True)
        return await health()

    @app.post("/rate")
    async def rate(body: Rate) -> Rate:
        await live_run().set_learning_rate(body.lr)
        shown["lr"] = body.lr
        return body

    return app
