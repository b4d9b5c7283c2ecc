"""Run the core tests at either end of what pyproject.toml admits, each in an environment under .tools/.

lowest: every dependency at its lowest version, over this environment, which lends torch and the tests' tools.
newest: the newest Python and torch of conda-forge, through micromamba, and the newest of all the others.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Two builds of CuPy cannot be in one environment.
EXTRAS = {
    name: each for name, each in PROJECT["optional-dependencies"].items() if name not in ("dev", "cuda12")
}
REQUIRED = [
    requirement
    for group in (PROJECT["dependencies"], *EXTRAS.values())
    for requirement in group
    if not requirement.startswith("streamblob[")
]
TOOLS = "anyio gguf hypothesis pytest pytest-timeout pytest-trio pytest-xdist safetensors transformers"
CORE = "bench cli deltas devices formats loading native saving series sources tensors"


def install(python, requirements):
    command = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*command, *requirements], check=True)


def lowest(folder):
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (lent := packages / "lent.pth").unlink(missing_ok=True)
    install(folder / "bin/python", [re.sub(r">=([^,]+).*", r"==\1", each) for each in REQUIRED])
    lent.write_text(sysconfig.get_path("purelib"))


def newest(folder):
    if not folder.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", folder]
        subprocess.run([*create, "python", "pytorch=*=cpu_generic*"], check=True)
    install(folder / "bin/python", ["--upgrade", *REQUIRED, *TOOLS.split()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("end", choices=["lowest", "newest"])
    parser.add_argument("pytest", nargs=argparse.REMAINDER, help="its arguments, instead of the core tests")
    options = parser.parse_args()
    folder = ROOT / ".tools" / options.end
    (lowest if options.end == "lowest" else newest)(folder)
    tests = options.pytest or ["-n2", "-m", "not slow", *(f"tests/{name}" for name in CORE.split())]
    command = [folder / "bin/python", "-m", "pytest", *tests]
    sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}))


if __name__ == "__main__":
    main()
