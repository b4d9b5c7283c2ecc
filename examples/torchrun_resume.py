"""Train under FSDP2, save in the background, and resume on any number of ranks.

torchrun --standalone --nproc-per-node 3 examples/torchrun_resume.py checkpoint/ --steps 4
torchrun --standalone --nproc-per-node 2 examples/torchrun_resume.py checkpoint/ --steps 8
streamblob inspect checkpoint/
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from streamblob.torch import StorageReader, StorageWriter


class Training:
    """DCP calls `state_dict` and `load_state_dict`."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 1)).to(device)
        fully_shard(self.model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.step = 0

    def advance(self):
        # One batch for all ranks, so that runs on different numbers of them can be compared.
        inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(self.step)).to(self.device)
        loss = nn.functional.mse_loss(self.model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        self.step = state["step"]


def main():
    parser = argparse.ArgumentParser(description="Train, save and resume on any number of ranks.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=4, help="the step to stop at")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    # A background save needs a group of its own, or its collectives would mix with training's.
    savers = dist.new_group(backend="gloo")
    training = Training(options.device)

    # The index is written last, so it is there only if a save was completed.
    if (options.folder / "model.sblob.index.json").exists():
        dcp.load({"training": training}, storage_reader=StorageReader(options.folder))

    saving = None
    while training.step < options.steps:
        loss = training.advance()
        if dist.get_rank() == 0:
            print(f"step {training.step}: loss {loss:.5f}", flush=True)
        if training.step % 2 == 0 or training.step == options.steps:
            if saving:
                saving.result()
            saving = dcp.async_save(
                {"training": training}, storage_writer=StorageWriter(options.folder), process_group=savers
            )
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
