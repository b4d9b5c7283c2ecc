"""A server that follows a trainer: it takes each new step while it keeps answering, and never a bad one.

    pip install torch fastapi uvicorn
    python examples/hot_swap_server.py run/                          # the trainer
    SERIES=run/ uvicorn --app-dir examples hot_swap_server:app       # the server
    curl 127.0.0.1:8000/predict --json '[1, 2, 3, 4]'

The series may as well be a URL, such as s3://bucket/run.
"""

import asyncio
import logging
import os
import sys
import time
from contextlib import asynccontextmanager

import torch
from fastapi import FastAPI

import streamblob as sb

POLL_SECONDS = float(os.environ.get("POLL_SECONDS", 1))


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.ReLU(), torch.nn.Linear(256, 2))


def train(folder, steps, seconds_between=1):
    """Publishes bfloat16 weights, few of which change in a step. Nine of ten saves hold only those."""
    model = make_model()
    optim = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with sb.sync.series(folder, full_every=10, keep=2) as run:
        first = max(run.steps(), default=0) + 1
        for step in range(first, first + steps):
            inputs = torch.randn(32, 4)
            optim.zero_grad()
            (model(inputs) - inputs[:, :2]).square().mean().backward()
            optim.step()
            run.save(step, {name: each.bfloat16() for name, each in model.state_dict().items()})
            time.sleep(seconds_between)
    return model


async def swap(app, run, spare):
    """Updates the model that no request is using, and returns the one that they were."""
    report = await run.update(spare.state_dict())
    retired, app.state.model, app.state.step = app.state.model, spare, report.step
    return retired


async def follow(app, run, spare):
    while True:
        try:
            async for _ in run.watch(interval=POLL_SECONDS):
                spare = await swap(app, run, spare)
        except (sb.StreamBlobError, FileNotFoundError) as error:
            logging.error("still serving step %s: %s", app.state.step, error)
            await asyncio.sleep(POLL_SECONDS)


@asynccontextmanager
async def lifespan(app):
    run = sb.series(os.environ["SERIES"])
    if not await run.steps():
        logging.warning("waiting for the trainer's first step")
    # uvicorn does not heed Ctrl-C while it starts.
    await asyncio.wait_for(anext(run.watch(interval=POLL_SECONDS)), timeout=60)
    app.state.model = make_model().bfloat16()
    following = asyncio.create_task(follow(app, run, await swap(app, run, make_model().bfloat16())))
    yield
    following.cancel()
    await asyncio.wait([following])


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
async def predict(features: tuple[float, float, float, float]):
    # It runs on the event loop, so no swap comes in its midst.
    with torch.no_grad():
        output = app.state.model(torch.tensor(features, dtype=torch.bfloat16))
    return {"step": app.state.step, "output": output.tolist()}


if __name__ == "__main__":
    train(sys.argv[1], 1000)
