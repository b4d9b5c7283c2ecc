"""A small training run. As a script, it resumes from one checkpoint and writes the next."""

import random
import sys

import numpy as np
import torch

import streamblob as sb


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.python, self.numpy = random.Random(seed), np.random.default_rng(seed)
        embedding, head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16)
        head.weight = embedding.weight
        self.model = torch.nn.Sequential(embedding, torch.nn.BatchNorm1d(8), torch.nn.Dropout(), head)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=10)

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = torch.from_numpy(self.numpy.integers(16, size=self.python.randint(4, 9)))
            loss = torch.nn.functional.cross_entropy(self.model(tokens), tokens.roll(1))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            losses.append(loss.item())
        return losses

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")}
        return {
            **parts,
            "random": (self.python.getstate(), self.numpy.bit_generator.state, torch.get_rng_state()),
        }

    def resume(self, state):
        for name in ("model", "optimizer", "scheduler"):
            getattr(self, name).load_state_dict(state[name])
        python, self.numpy.bit_generator.state, torch_state = state["random"]
        self.python.setstate(python)
        torch.set_rng_state(torch_state)


if __name__ == "__main__":
    run = Run(seed=1)
    run.resume(sb.sync.load(sys.argv[1], framework="torch").tree())
    sb.sync.save(sys.argv[2], {"losses": run.train(4), **run.state()})
