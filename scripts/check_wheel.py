"""Install the wheel, and the last commit by its git URL, each with no extras in a fresh environment."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB = """
import importlib.resources, numpy as np, streamblob as sb
assert "site-packages" in sb.__file__ and (importlib.resources.files(sb) / "py.typed").is_file()
sb.sync.save("model/", {"w": np.arange(2_000_000)})
weights = sb.sync.load("model/", verify="require")
assert (weights["w"] == np.arange(2_000_000)).all()
"""


def check(requirement, folder):
    venv.create(folder / "env")
    python, command = folder / "env/bin/python", folder / "env/bin/streamblob"
    for step in (
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", requirement],
        [python, "-c", MAIN_JOB],
        [command, "convert", "model", "model.sblob"],
        [command, "verify", "model.sblob"],
    ):
        subprocess.run(step, cwd=folder, check=True)
    print(f"{requirement} works")


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT], check=True
    )
    check(next(scratch.glob("*.whl")), scratch / "wheel")
    check(f"git+{ROOT.as_uri()}", scratch / "git")
