"""A training loop that checkpoints in the background, and resumes where it stopped.

python examples/train_with_checkpoints.py run.sblob --steps 100
"""

import argparse
from pathlib import Path

import torch

import streamblob as sb


def train(path, steps, every=10):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
    optim = torch.optim.AdamW(model.parameters())
    done = 0
    if path.exists():
        state = sb.sync.load(path, framework="torch", verify="require").tree()
        model.load_state_dict(state["model"])
        optim.load_state_dict(state["optim"])
        torch.set_rng_state(state["rng"])
        done = state["step"]

    saving = None
    for step in range(done + 1, steps + 1):
        inputs = torch.randn(32, 16)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optim.zero_grad()
        loss.backward()
        optim.step()
        if step % every == 0 or step == steps:
            if saving:
                saving.result()  # Raises if that save failed, and keeps one snapshot in memory at most.
            state = {"model": model.state_dict(), "optim": optim.state_dict(), "rng": torch.get_rng_state()}
            saving = sb.sync.start_save(path, {**state, "step": step})
            print(f"step {step}: loss {loss.item():.4f}")
    if saving:
        saving.result()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    train(options.checkpoint, options.steps)
