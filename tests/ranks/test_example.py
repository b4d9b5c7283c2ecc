import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import streamblob as sb
from streamblob.torch import StorageWriter

from . import world

pytestmark = pytest.mark.slow

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "torchrun_resume.py")


def train(rank, folder, steps):
    training = runpy.run_path(EXAMPLE)["Training"]("cpu")
    for _ in range(steps):
        training.advance()
    dcp.save({"training": training}, storage_writer=StorageWriter(folder))


def test_torchrun_resumes_on_two_ranks_what_three_began(tmp_path):
    world.run(3, train, tmp_path / "resumed", 2)
    world.run(1, train, tmp_path / "unbroken", 5)
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    finished = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, EXAMPLE, tmp_path / "resumed", "--steps=5"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert [line.split(":")[0] for line in finished.stdout.splitlines()] == ["step 3", "step 4", "step 5"]
    resumed, unbroken = (sb.sync.load(tmp_path / name, framework="torch") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(dict(resumed), dict(unbroken))
    assert resumed.extras == unbroken.extras
