"""Build the sdist, and wheels for x86-64 and AArch64 Linux, into dist/ or the folder given."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MACHINES = ("x86_64", "aarch64")


def build_all(folder):
    with tempfile.TemporaryDirectory() as tools:
        venv.create(tools)
        python = Path(tools, "bin", "python")
        install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        subprocess.run([*install, "hatchling", "ziglang"], check=True)
        for target, machine in [("sdist", ""), *(("wheel", machine) for machine in MACHINES)]:
            subprocess.run(
                [python, "-m", "hatchling", "build", "--target", target, "--directory", folder],
                cwd=ROOT,
                env=os.environ | {"STREAMBLOB_WHEEL_MACHINE": machine},
                check=True,
            )


if __name__ == "__main__":
    build_all(Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "dist")
