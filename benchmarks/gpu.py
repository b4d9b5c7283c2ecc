"""The targets for a GPU: 8 GB from a warm cache, against every installed peer and against the link.

It needs CuPy, and for the peers a CUDA build of torch. cold.py has the target for a cold cache.
"""

from unittest import mock

from cases import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import in_fresh_process
from streamblob.bench.machine import describe_gpu
from streamblob.bench.model import write_model
from streamblob.bench.runner import run_benchmark
from streamblob.cli.bench import print_results

AHEAD = "first load, against every peer unverified"
STAGING = "pinned for staging"
SECOND = "second load, against H2D from pinned memory"


def pinned_by_a_load(folder):
    from cupy.cuda import runtime

    with mock.patch.object(runtime, "hostRegister", wraps=runtime.hostRegister) as register:
        sb.sync.load(folder, device="cuda:0", verify="require")
    assert register.called, "nothing was pinned, so the count is broken"
    return sum(call.args[1] for call in register.call_args_list)


def main():
    options = arguments(__doc__)
    try:
        in_fresh_process(describe_gpu, "cuda:0")
    except sb.DeviceError as error:
        print(error)
        for target in (AHEAD, STAGING, SECOND):
            print(f"not measured: {target}")
        return
    with scratch(options) as folder:
        write_model(folder / "model", int(8e9 * options.scale))
        pinned = in_fresh_process(pinned_by_a_load, folder / "model")
        results = run_benchmark(
            str(folder / "model"), device="cuda:0", caches=["warm"], rounds=options.rounds, folder=folder
        )
    print_results(results)
    rows = results.measured("warm")
    ours = rows["streamblob"]
    if peers := [row for row in rows.values() if row.kind == "peer" and not row.verified]:
        verdict(f"{AHEAD} (the fastest: {peers[0].label})", ours.speed / peers[0].speed, at_least=1)
    else:
        print(f"not measured: {AHEAD}: none ran")
    if "instanttensor-buffered" not in rows:
        print("not measured: against InstantTensor with buffered reads, the one to beat")
    verdict(STAGING, pinned / MIB, at_most=128, unit=" MiB")
    verdict(SECOND, ours.second_speed / rows["limit-h2d"].speed, at_least=0.9)


if __name__ == "__main__":
    main()
