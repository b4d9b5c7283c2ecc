"""A 1 GB .pt loaded with its CRC32s checked, against torch.load, which checks nothing. Warm cache."""

import torch
from cases import MIB, arguments, random_model, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import interleaved


def verified(path):
    weights = sb.sync.load(path, framework="torch", verify="require")
    assert weights.report.verified
    return weights


def compare(title, path, arrays, rounds):
    """How many times faster than torch.load the verified load is."""
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    print(f"{title}: {len(arrays)} tensors, {path.stat().st_size / MIB:.0f} MiB")
    arrays.clear()
    ours, theirs = verified(path), torch.load(path)
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[name].view(torch.int32), theirs[name].view(torch.int32)) for name in ours)
    del ours, theirs
    seconds = interleaved(
        {"torch.load": lambda: torch.load(path), "streamblob, verified": lambda: verified(path)}, rounds
    )
    return seconds["torch.load"] / seconds["streamblob, verified"]


def main():
    options = arguments(__doc__)
    with scratch(options) as folder:
        path = folder / "model.pt"
        speed = compare("Large tensors", path, random_model(options.scale * 1024 * MIB), options.rounds)
        verdict("verified speed against torch.load", speed, at_least=1.5)
        speed = compare(
            "Small tensors", path, random_model(options.scale * 10_000 * 4096, 4096), options.rounds
        )
        print(f"       verified speed against torch.load: {speed:.2f}x (no target)")


if __name__ == "__main__":
    main()
