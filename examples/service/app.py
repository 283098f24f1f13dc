"""A service that learns digits from the samples it is sent, and predicts from the same model."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from guards import Guards
from inbox import Inbox
from pydantic import BaseModel, Field
from torch import nn

from asynctrain import (
    Context,
    Orchestrator,
    PostUpdate,
    Recipe,
    RunStarted,
    StateError,
    observer,
    supervised,
)
from asynctrain_plugins import Checkpointer

MAX_SAMPLES = 256

Image = Annotated[
    list[Annotated[float, Field(ge=0, le=16, strict=True)]], Field(min_length=64, max_length=64)
]


class Sample(BaseModel):
    pixels: Image
    label: int = Field(ge=0, le=9, strict=True)


class Samples(BaseModel):
    samples: list[Sample] = Field(min_length=1, max_length=MAX_SAMPLES)


class Question(BaseModel):
    pixels: Image


class Rate(BaseModel):
    lr: float = Field(gt=0, le=1, strict=True)


RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
    loss=supervised(F.cross_entropy),
    clip_norm=5.0,
)


def make_app(
    folder: Path,
    *,
    isolation: Literal["thread", "process"] = "thread",
    capacity: int = 4096,
    hosts: list[str] | None = None,
    recipe: Recipe = RECIPE,
) -> FastAPI:
    inbox = Inbox(capacity)
    curve: deque[tuple[int, float]] = deque(maxlen=500)
    shown: dict[str, Any] = {"lr": None}

    @observer(RunStarted, PostUpdate)
    async def watch(event: RunStarted | PostUpdate, ctx: Context) -> None:
        if isinstance(event, RunStarted):
            shown["lr"] = ctx.learning_rate
        elif not event.skipped:
            curve.append((event.step, event.loss))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        plugins = [Checkpointer(folder, every=200), watch]
        orchestrator = Orchestrator(recipe, plugins=plugins, isolation=isolation)
        async with orchestrator.open_run(inbox.batches(), resume_from=folder) as run:
            app.state.run = run
            yield
            # What was accepted is learned. Leaving the block then stops the run, which saves.
            if run.state != "failed" and inbox.accepted:
                inbox.close()
                await run.resume()
                await run.wait()

    app = FastAPI(title="asynctrain service", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guards, max_bytes=2**20, hosts=hosts)

    def live_run() -> Any:
        if (state := app.state.run.state) not in ("running", "paused"):
            raise HTTPException(503, f"training is {state}; see /health")
        return app.state.run

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        # Not the default, which echoes the input and so fails on a NaN.
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5]]
        return JSONResponse({"detail": "; ".join(faults)}, 422)

    @app.exception_handler(StateError)
    async def too_late(request: Request, error: StateError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("index.html"))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        run = app.state.run
        if run.state == "failed":
            (error,) = await asyncio.gather(run.wait(), return_exceptions=True)
            raise HTTPException(503, f"training has failed: {error!r}")
        return {"state": live_run().state, "step": run.step}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        run = app.state.run
        return {"state": run.state, "step": run.step, "queued": len(inbox), **shown, "loss": curve}

    @app.post("/samples", status_code=202)
    async def learn(body: Samples) -> dict[str, int]:
        live_run()
        if not inbox.offer([(sample.pixels, sample.label) for sample in body.samples]):
            raise HTTPException(429, "the queue is full; send these again", {"Retry-After": "1"})
        return {"accepted": len(body.samples), "queued": len(inbox)}

    @app.post("/predict")
    async def predict(body: Question) -> dict[str, Any]:
        answer = await live_run().predict(torch.tensor([body.pixels]) / 16, max_lag=10)
        chances = answer.output[0].softmax(0).tolist()
        return {"label": chances.index(max(chances)), "chances": chances, "step": answer.step}

    @app.post("/pause")
    async def pause() -> dict[str, Any]:
        await live_run().pause()
        return await health()

    @app.post("/resume")
    async def resume() -> dict[str, Any]:
        await live_run().resume()
        return await health()

    @app.post("/rate")
    async def rate(body: Rate) -> Rate:
        await live_run().set_learning_rate(body.lr)
        shown["lr"] = body.lr
        return body

    return app
