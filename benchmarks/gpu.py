"""The targets for a GPU: 8 GB from a warm cache, against the link and against every installed peer.

It needs CuPy, and for the peers a CUDA build of torch. engine.py has the targets for a cold cache.
Each case prints when it ends, and the peers come last: every run of each is a process that loads twice.
Where time is short, choose with --case, or pass --rounds 1.
"""

import statistics
import sys
from functools import partial
from unittest import mock

from cases import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.fresh import RunError
from streamblob.bench.harness import in_fresh_process, timed
from streamblob.bench.machine import describe_gpu
from streamblob.bench.model import write_model
from streamblob.bench.runner import run_benchmark
from streamblob.cli.bench import print_results

DEVICE = "cuda:0"
AHEAD = "first load, against every peer unverified"
STAGING = "pinned for staging"
SECOND = "second load, against H2D from pinned memory"


def pinned_by_a_load(model):
    from cupy.cuda import runtime

    with mock.patch.object(runtime, "hostRegister", wraps=runtime.hostRegister) as register:
        sb.sync.load(model, device=DEVICE, verify="require")
    assert register.called, "nothing was pinned, so the count is broken"
    return sum(call.args[1] for call in register.call_args_list)


def staging(model, rounds):
    verdict(STAGING, in_fresh_process(pinned_by_a_load, model) / MIB, at_most=128, unit=" MiB")


def measured(model, rounds, only=()):
    def progress(doing, done, total):
        print(f"{done}/{total}: {doing}" if total else doing, file=sys.stderr)

    options = {"caches": ["warm"], "rounds": rounds, "only": only, "folder": model.parent}
    print_results(results := run_benchmark(str(model), device=DEVICE, progress=progress, **options))
    return results.measured("warm")


def link(model, rounds):
    rows = measured(model, rounds, only=["streamblob"])
    verdict(SECOND, rows["streamblob"].second_speed / rows["limit-h2d"].speed, at_least=0.9)


def later_loads(source, rounds, options):
    """The first load compiles and tries the kernel, and fills CuPy's pool."""
    load = partial(sb.sync.load, source, device=DEVICE, **options)
    return statistics.median([timed(load)[1].seconds for _ in range(rounds + 1)][1:])


def kernel(model, rounds):
    """It has no target. A stream's next copy waits for its kernel, so the count of streams may matter."""
    sb.sync.convert(model, packed := model.with_name("packed.sblob"), compress=True)
    loads = {"as stored": (model, None), "cast to float16": (model, "float16"), "compressed": (packed, None)}
    for name, (source, dtype) in loads.items():
        for streams in (sb.Tuning.streams, 16):
            options = {"dtype": dtype, "tuning": sb.Tuning(streams=streams)}
            print(
                f"  {name}, {streams} streams: {in_fresh_process(later_loads, source, rounds, options):.3f} s"
            )
    packed.unlink()


def peers(model, rounds):
    rows = measured(model, rounds)
    if rivals := [row for row in rows.values() if row.kind == "peer" and not row.verified]:
        ratio = rows["streamblob"].speed / rivals[0].speed
        verdict(f"{AHEAD} (the fastest: {rivals[0].label})", ratio, at_least=1)
    else:
        print(f"not measured: {AHEAD}: none ran")
    if "instanttensor-buffered" not in rows:
        print("not measured: against InstantTensor with buffered reads, the one to beat")


def main():
    options = arguments(__doc__, [staging, link, kernel, peers])
    # What was measured survives a time limit, even through a pipe.
    sys.stdout.reconfigure(line_buffering=True)
    try:
        in_fresh_process(describe_gpu, DEVICE)
    except RunError as error:
        print(error)
        for target in (STAGING, SECOND, AHEAD):
            print(f"not measured: {target}")
        return
    with scratch(options) as folder:
        write_model(folder / "model", int(8e9 * options.scale))
        for case in options.cases:
            case(folder / "model", options.rounds)


if __name__ == "__main__":
    main()
