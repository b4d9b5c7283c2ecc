"""Load mutations of valid files of every format, each under a cap on time and memory.

The only good outcomes are a load and a StreamBlobError. Files with any other are kept.
"""

import argparse
import faulthandler
import itertools
import os
import resource
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.formats import fuzzing

SLOW_SECONDS, HUNG_SECONDS = 5, 60
# Room for the views that a small file may expand to, which is a stated limit.
MEMORY_BYTES = 6 << 30


def cap_memory():
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + MEMORY_BYTES,) * 2)


def fault_in(path, format_name, seed):
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
    started = time.process_time()
    try:
        fuzzing.exercise(path, format_name, seed)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(where.filename).name}:{where.lineno}"
    finally:
        faulthandler.cancel_dump_traceback_later()
    return f"slow: {path.name}" if time.process_time() - started > SLOW_SECONDS else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", type=Path, help="more valid files to start from")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="streamblob-fuzz-"))
    print(f"working in {folder}", flush=True)
    corpus = [*fuzzing.corpus(folder), *((path.name, None, path.read_bytes()) for path in options.samples)]
    cap_memory()
    faults, count = set(), 0
    deadline = time.monotonic() + 60 * options.minutes
    for seed in itertools.takewhile(
        lambda _: time.monotonic() < deadline, itertools.count(options.first_seed)
    ):
        for name, format_name, data in corpus:
            (folder / name).write_bytes(fuzzing.mutate(name, data, seed))
            count += 1
            if (fault := fault_in(folder / name, format_name, seed)) and fault not in faults:
                faults.add(fault)
                print(f"{fault}: {shutil.copy(folder / name, folder / f'seed{seed}-{name}')}", flush=True)
    print(f"{count} mutations of {len(corpus)} files, {len(faults)} kinds of fault")
    if not faults:
        shutil.rmtree(folder)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
