import gc
import os
import sys

import pytest
from safetensors.numpy import save_file

from streamblob.bench import runner
from streamblob.bench.fresh import outcome_of
from tests.support import random_tensors

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def in_one_process(monkeypatch):
    """Spares a test the start of a process for each run. Returns the arguments of each."""
    calls = []

    def call(function, *args, folder, timeout):
        calls.append(args)
        if isinstance(result := outcome_of(function, args), Exception):
            raise result
        return result

    monkeypatch.setattr(runner, "in_fresh_process", call)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    # With torch imported, a collection takes longer than a tiny run.
    monkeypatch.setattr(gc, "collect", lambda: 0)
    return calls


@pytest.fixture
def unsealed(tmp_path):
    path = tmp_path / "given" / "model.safetensors"
    path.parent.mkdir()
    save_file(random_tensors(), path)
    return path
