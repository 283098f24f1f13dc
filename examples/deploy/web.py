"""Each worker of the web server follows the folder that is named in CHECKPOINTS."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import torch
from digits_model import build
from fastapi import Body, FastAPI, HTTPException
from pydantic import Field

from asynctrain import Overloaded, follow

Pixels = Annotated[list[Annotated[float, Field(ge=0, le=16)]], Field(min_length=64, max_length=64)]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with follow(os.environ["CHECKPOINTS"], model=build, every=0.1) as served:
        app.state.predictor = served.predictor()
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
async def predict(pixels: Annotated[Pixels, Body(embed=True)]) -> dict[str, Any]:
    try:
        answer = await app.state.predictor(torch.tensor([pixels]) / 16)
    except Overloaded as error:
        raise HTTPException(429, str(error)) from None
    scores = answer.output[0]
    where = {"step": answer.step, "worker": os.getpid()}
    return {"label": scores.argmax().item(), "scores": scores.tolist(), **where}
