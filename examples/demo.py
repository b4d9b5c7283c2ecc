"""Write a model, load it verified (onto the GPU if there is one), and print the throughput."""

import importlib.util
import tempfile

from rich.progress import BarColumn, DownloadColumn, Progress

import streamblob as sb
from streamblob.bench.model import write_model


def best_device():
    if importlib.util.find_spec("cupy"):
        import cupy

        if cupy.cuda.is_available():
            return "cuda"
    return "cpu"


def main(nbytes=2**30):
    device = best_device()
    with (
        tempfile.TemporaryDirectory() as folder,
        Progress("{task.description}", BarColumn(), DownloadColumn()) as bars,
    ):

        def bar(label):
            task = bars.add_task(label)
            return lambda done, total: bars.update(task, completed=done, total=total)

        write_model(folder, nbytes, progress=bar("Writing"))
        weights = sb.sync.load(folder, device=device, verify="require", progress=bar("Loading"))

    report = weights.report
    gigabytes = report.bytes_delivered / 1e9
    print(
        f"Loaded {len(weights)} tensors to {device}: {gigabytes:.2f} GB in {report.seconds:.2f} s"
        f" ({gigabytes / report.seconds:.2f} GB/s), verified: {report.verified}"
    )


if __name__ == "__main__":
    main()
