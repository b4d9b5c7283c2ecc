"""A verified load from a cold cache, against the fastest of several plain ways to read the storage.

--dir chooses the storage. It loads to the host, and to a GPU if there is one.
"""

from harness import MIB, arguments, verdict

from streamblob import DeviceError
from streamblob.bench.runner import run_benchmark
from streamblob.cli.bench import print_results


def main():
    options = arguments(__doc__)
    for device in ("cpu", "cuda"):
        try:
            results = run_benchmark(
                device=device,
                nbytes=int(2048 * MIB * options.scale),
                caches=["cold"],
                rounds=options.rounds,
                only=["streamblob*"],
                folder=options.dir,
            )
        except DeviceError as error:
            print(f"not measured: cold, to {device}: {error}")
            continue
        print_results(results)
        rows = results.measured("cold")
        limit = max((row for row in rows.values() if row.kind == "limit"), key=lambda row: row.speed)
        verdict(
            f"cold, to {device}, against {limit.label}", rows["streamblob"].speed / limit.speed, at_least=0.9
        )


if __name__ == "__main__":
    main()
