"""How long a checkpoint stalls a training loop: a series, against torch.save and DCP's async_save."""

import itertools
import os
import shutil
import warnings
from concurrent.futures import Future

import torch
import torch.distributed.checkpoint as dcp
from cases import MIB, arguments, random_model, scratch, verdict
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import streamblob as sb
import streamblob.torch
from streamblob.bench.harness import interleaved

OURS = ("series", "torch series")
DCP = ("async_save", "async_save with a kept stager")


def main(folder, options):
    warnings.simplefilter("ignore")
    model = random_model(2048 * MIB * options.scale)
    # Random bits would hold NaNs, and the search for one would end early.
    state = {name: torch.from_numpy(array).uniform_() for name, array in model.items()}
    steps, running = itertools.count(), []
    stager = DefaultStager(StagingOptions(False, False, False, False))
    with (
        sb.sync.series(folder / "series", keep=1) as run,
        streamblob.torch.series(folder / "ranks", keep=1) as ranks,
    ):
        rivals = {
            "torch.save": lambda: torch.save(state, folder / "theirs" / "state.pt"),
            DCP[0]: lambda: running.append(dcp.async_save(state, checkpoint_id=folder / "theirs")),
            DCP[1]: lambda: running.append(
                dcp.async_save(state, checkpoint_id=folder / "theirs", async_stager=stager)
            ),
            OURS[0]: lambda: run.save(next(steps), state),
            OURS[1]: lambda: ranks.save(next(steps), state),
        }

        def settle():
            """As if the steps between two checkpoints took longer than the disk does."""
            while running:
                saving = running.pop()
                (saving if isinstance(saving, Future) else saving.upload_completion).result()
            run.wait()
            ranks.wait()
            shutil.rmtree(folder / "theirs", ignore_errors=True)
            (folder / "theirs").mkdir()
            os.sync()

        print(f"The stall of one checkpoint of {sum(each.nbytes for each in state.values()) // MIB} MiB")
        seconds = interleaved(rivals, options.rounds, before=settle)
        settle()
    for ours in OURS:
        verdict(f"{ours}, as a share of torch.save", seconds[ours] / seconds["torch.save"], at_most=0.2)
        for theirs in DCP:
            verdict(f"{ours}, as a share of {theirs}", seconds[ours] / seconds[theirs], at_most=1)


if __name__ == "__main__":
    options = arguments(__doc__)
    with scratch(options) as folder:
        main(folder, options)
