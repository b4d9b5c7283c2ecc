"""A training loop that checkpoints in the background, and resumes from the newest step that is intact.

python examples/train_with_checkpoints.py run/ --steps 100
"""

import argparse

import torch

import streamblob as sb


def train(folder, steps, every=10):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
    optim = torch.optim.AdamW(model.parameters())
    with sb.sync.series(folder, keep=3, keep_best=("loss", "min")) as run:
        done = 0
        if run.steps():
            found = run.load(framework="torch")
            state, done = found.tree(), found.report.step
            model.load_state_dict(state["model"])
            optim.load_state_dict(state["optim"])
            torch.set_rng_state(state["rng"])

        for step in range(done + 1, steps + 1):
            inputs = torch.randn(32, 16)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optim.zero_grad()
            loss.backward()
            optim.step()
            if step % every == 0 or step == steps:
                state = {
                    "model": model.state_dict(),
                    "optim": optim.state_dict(),
                    "rng": torch.get_rng_state(),
                }
                run.save(step, state, metrics={"loss": loss})
                print(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="or a URL such as s3://bucket/run")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    train(options.folder, options.steps)
