"""Compiles test programs as the library itself is compiled."""

import runpy
import shutil
import subprocess
from pathlib import Path

BUILD = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "build_native.py"))


def compile_c(*arguments, compiler=None):
    flags = [flag for flag in BUILD["FLAGS"] if "visibility" not in flag]
    subprocess.run(
        [*(compiler or (["cc"] if shutil.which("cc") else BUILD["ZIG"])), *flags, "-Werror", *arguments],
        check=True,
    )
