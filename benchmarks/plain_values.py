"""Saving and loading a million plain values, beside pickle; and how soon too many are refused."""

import contextlib
import pickle
import zipfile
from functools import partial

from cases import arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import interleaved

KINDS = {
    "integers": lambda count: list(range(count)),
    "floats": lambda count: [number / 7 for number in range(count)],
    "records of four": lambda count: [{"a": n, "b": n / 7, "c": None, "d": "x"} for n in range(count // 5)],
}


def compare(path, values, rounds):
    interleaved(
        {
            "save": partial(sb.sync.save, path, values),
            "load": lambda: sb.sync.load(path).tree(),
            "pickle": lambda: pickle.loads(pickle.dumps(values)),
        },
        rounds,
    )


def speed(folder, options):
    for kind, make in KINDS.items():
        sb.sync.save(path := folder / "values.sblob", values := make(int(options.scale * 1_000_000)))
        print(f"{kind}:")
        compare(path, values, options.rounds)


def refuse(path):
    with contextlib.suppress(sb.FormatError):
        sb.sync.load(path)
        raise AssertionError(f"{path} was not refused")


def refusal(folder, options):
    pickles = {
        "instructions": b"\x80\x02" + b"N0" * 8_500_000 + b"}.",
        "values": pickle.dumps(list(range(5_000_000)), 2),
    }
    for limit, data in pickles.items():
        with zipfile.ZipFile(folder / "long.pt", "w") as archive:
            archive.writestr("long/data.pkl", data)
        seconds = interleaved({limit: partial(refuse, folder / "long.pt")}, options.rounds)[limit]
        verdict(f"a pickle past the limit of {limit} is refused in", seconds, at_most=2, unit=" s")


def main():
    options = arguments(__doc__, [speed, refusal])
    with scratch(options) as folder:
        for case in options.cases:
            case(folder, options)


if __name__ == "__main__":
    main()
