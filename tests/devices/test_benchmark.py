import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_with_no_gpu_it_says_what_was_not_measured():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.count("not measured")) == (0, 3), ended.stderr
