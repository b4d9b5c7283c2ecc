"""Run the core tests at either end of what pyproject.toml admits, each in an environment under .tools/.

lowest: every dependency at its lowest version, over this environment, which lends torch and the tests' tools.
    The tests that import transformers are skipped.
newest: conda-forge's newest Python, through micromamba, and the newest dependencies. torch comes late to a
    new Python, so this runs only tests that do without it.
newest-torch: the same with the newest torch, on the newest Python that it is built for, and all core tests.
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
TOOLS = "anyio hypothesis pytest pytest-timeout pytest-trio pytest-xdist safetensors"
CORE = "bench cli deltas devices formats loading native saving series sources tensors"
WITHOUT_TORCH = """
    cli/test_commands.py loading/test_bridge.py loading/test_load_into.py
    loading/test_open.py native saving/test_atomic.py saving/test_compression.py saving/test_succeeded.py
    sources/test_cache.py sources/test_http.py sources/test_streams.py test_imports.py test_public_names.py
"""
NO_TRANSFORMERS = """
import pytest
pytest.skip("transformers 5 needs a later huggingface_hub than the lowest", allow_module_level=True)
"""


def install(python, requirements):
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*command, *requirements], check=True)


def lowest(folder):
    venv.create(folder, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (lent := packages / "lent.pth").unlink(missing_ok=True)
    install(folder / "bin/python", [re.sub(r">=([^,]+).*", r"==\1", each) for each in REQUIRED])
    lent.write_text(sysconfig.get_path("purelib"))
    (packages / "transformers.py").write_text(NO_TRANSFORMERS)


def newest(folder, from_conda, from_pip):
    if not folder.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", folder]
        subprocess.run([*create, "python", *from_conda], check=True)
    install(folder / "bin/python", ["--upgrade", *from_pip, *TOOLS.split()])


ENDS = {
    "lowest": (lowest, CORE),
    "newest": (
        lambda folder: newest(folder, [], [each for each in REQUIRED if "cuda" not in each]),
        WITHOUT_TORCH,
    ),
    "newest-torch": (
        lambda folder: newest(folder, ["pytorch=*=cpu_generic*"], [*REQUIRED, "gguf", "transformers"]),
        CORE,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("end", choices=ENDS)
    parser.add_argument("pytest", nargs=argparse.REMAINDER, help="its arguments, instead of the core tests")
    options = parser.parse_args()
    folder = ROOT / ".tools" / options.end
    prepare, names = ENDS[options.end]
    prepare(folder)
    tests = options.pytest or ["-n2", "-m", "not slow", *(f"tests/{name}" for name in names.split())]
    # The lending environment announces a plugin that the lowest huggingface_hub does not have.
    command = [folder / "bin/python", "-m", "pytest", "-p", "no:huggingface_hub", *tests]
    sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}))


if __name__ == "__main__":
    main()
