"""A chat service that learns from ratings while it answers.

Any OpenAI client can talk to it under /v1. To rate an answer from -1 to 1, post
{"id": the answer's id, "rating": 1} to /rate with the same key. The reply comes once the rating is
in a checkpoint. Started again, the service goes on from there.
"""

import argparse
import hmac
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

from asynctrain import Inbox, Loss, Orchestrator, Overloaded, Recipe
from asynctrain_plugins import Checkpointer

try:
    import uvicorn
    from fastapi import Body, FastAPI, Header, HTTPException
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from asynctrain_plugins.llm import ChatEndpoint, Sampler, pack, token_log_probs
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples,llm]"') from None


def adapted(name: str) -> nn.Module:
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=32))


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Loss:
    """PPO's, with the rating as the advantage. A rating may come many updates after its answer."""
    mask, ratings = batch["mask"], batch["rewards"][:, None]
    ratio = (token_log_probs(model, batch) - batch["log_probs"]).exp()
    return Loss(
        -torch.min(ratio * ratings, ratio.clamp(0.8, 1.2) * ratings)[mask].mean(), mask.sum()
    )


def make_app(model: str, folder: str, key: str) -> FastAPI:
    recipe = Recipe(
        model=partial(adapted, model),
        optimizer=lambda model: torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], 3e-4
        ),
        loss=loss,
        clip_norm=1.0,
    )
    sampler = Sampler(AutoTokenizer.from_pretrained(model), max_batch=16, max_length=1024)
    inbox = Inbox(batch_size=4, capacity=256, collate=lambda rated: pack(*zip(*rated, strict=True)))
    orchestrator = Orchestrator(recipe, plugins=[Checkpointer(folder, weights="trainable")])

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with orchestrator.open_run(inbox, resume_from=folder) as run:
            app.state.endpoint = ChatEndpoint(sampler, run=run, api_key=key)
            app.mount("/", app.state.endpoint)
            yield

    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)

    @app.post("/rate")
    async def rate(
        id: Annotated[str, Body()],
        rating: Annotated[float, Body(ge=-1, le=1)],
        authorization: Annotated[str, Header()] = "",
    ) -> dict[str, int]:
        if not hmac.compare_digest(authorization.encode(), f"Bearer {key}".encode()):
            raise HTTPException(401, "the API key is unknown")
        try:
            ticket = inbox.put_nowait((app.state.endpoint.completion(id), rating))
        except KeyError:
            raise HTTPException(404, "there is no recent answer with that id") from None
        except Overloaded as error:
            raise HTTPException(429, str(error)) from None
        await ticket.saved()
        return {"step": await ticket.trained()}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="chat-checkpoints")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if not (api_key := os.environ.get("CHAT_API_KEY")):
        print(
            "CHAT_API_KEY is not set, so the key is", api_key := secrets.token_hex(16), flush=True
        )
    uvicorn.run(make_app(options.model, options.folder, api_key), port=options.port)
