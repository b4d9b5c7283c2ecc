"""A server that swaps its weights while it keeps answering, and keeps the old ones if the new are bad.

    MODELS=models/ uvicorn --app-dir examples hot_swap_server:app

The folder holds v1.sblob, v2.sblob and so on, each the state dict of `make_model()`.
"""

import os
from contextlib import asynccontextmanager
from pathlib import Path

import torch
from fastapi import FastAPI, HTTPException

import streamblob as sb


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.ReLU(), torch.nn.Linear(256, 2))


async def load_version(version):
    """A new model, which no request can see until all of it has been checked."""
    path = Path(os.environ["MODELS"], f"v{version}.sblob")
    weights = await sb.load(path, framework="torch", verify="require")
    with torch.device("meta"):
        model = make_model()
    model.load_state_dict(weights, assign=True)
    return version, model.eval()


@asynccontextmanager
async def lifespan(app):
    app.state.serving = await load_version(1)
    yield


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
def predict(features: tuple[float, float, float, float]):
    version, model = app.state.serving
    with torch.inference_mode():
        return {"version": version, "output": model(torch.tensor(features)).tolist()}


@app.put("/weights/{version}")
async def swap(version: int):
    try:
        app.state.serving = await load_version(version)
    except (sb.StreamBlobError, FileNotFoundError) as error:
        raise HTTPException(422, f"still serving v{app.state.serving[0]}: {error}") from error
    return {"version": version}
