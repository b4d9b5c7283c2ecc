import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import streamblob as sb
from streamblob._io.local_file import LocalFile
from tests.support import assert_same, flip_bit, offset_of, read_through

EXAMPLES = Path(__file__).parents[2] / "examples"
FEATURES = [1.0, 2.0, 3.0, 4.0]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A client, and the model behind each version."""
    example = runpy.run_path(EXAMPLES / "hot_swap_server.py")
    models = {version: example["make_model"]() for version in (1, 2)}
    for version, model in models.items():
        sb.sync.save(tmp_path / f"v{version}.sblob", model.state_dict())
    monkeypatch.setenv("MODELS", str(tmp_path))
    with TestClient(example["app"]) as client:
        yield client, models


def assert_serves(client, models, version):
    output = models[version](torch.tensor(FEATURES)).tolist()
    assert client.post("/predict", json=FEATURES).json() == {"version": version, "output": output}


def test_the_server_answers_while_it_swaps(server, monkeypatch):
    client, models = server
    reading, resume, read_into = threading.Event(), threading.Event(), LocalFile.read_into

    def held_up(*args):
        reading.set()
        resume.wait(30)
        read_into(*args)

    read_through(monkeypatch, held_up)
    with ThreadPoolExecutor(1) as pool:
        swap = pool.submit(client.put, "/weights/2")
        assert reading.wait(30)
        assert_serves(client, models, 1)
        assert not swap.done()
        resume.set()
        assert swap.result().json() == {"version": 2}
    assert_serves(client, models, 2)


def test_the_server_keeps_its_weights_when_the_new_ones_are_bad(server, tmp_path):
    client, models = server
    flip_bit(tmp_path / "v2.sblob", offset_of(tmp_path / "v2.sblob", models[2][2].weight))
    for version, cause in ((2, "checksum failed for tensor '2.weight'"), (3, "No such file")):
        answer = client.put(f"/weights/{version}")
        assert answer.status_code == 422 and cause in answer.json()["detail"]
        assert_serves(client, models, 1)


def test_training_that_stops_and_resumes_equals_training_that_does_not(tmp_path, capsys):
    train = runpy.run_path(EXAMPLES / "train_with_checkpoints.py")["train"]
    train(tmp_path / "stopped", 15)
    resumed = train(tmp_path / "stopped", 30)
    assert [line[:7] for line in capsys.readouterr().out.splitlines()] == [
        f"step {step}" for step in (10, 15, 20, 30)
    ]
    assert_same(resumed.state_dict(), train(tmp_path / "unbroken", 30).state_dict())


CAPPED_PASS = """
import os, resource, runpy, sys
import numpy as np

example = runpy.run_path(sys.argv[1])
example["main"](8)  # Starts the threads, whose stacks count against the limit.
in_use = int(open("/proc/self/statm").read().split()[5]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_DATA, (in_use + (256 << 20),) * 2)
np.save(sys.argv[2], example["main"](128))
"""


def test_a_model_of_twice_the_memory_allowed(tmp_path):
    script = EXAMPLES / "layer_by_layer.py"
    subprocess.run([sys.executable, "-c", CAPPED_PASS, script, tmp_path / "output.npy"], check=True)
    example = runpy.run_path(script)
    hidden = np.ones(example["WIDTH"], np.float32)
    for number in range(128):
        hidden = np.tanh(hidden @ example["make_layer"](number))
    assert np.array_equal(np.load(tmp_path / "output.npy"), hidden) and hidden.std() > 0.1
