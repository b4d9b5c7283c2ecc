"""Average the weights of several checkpoints, with only a few tensors of each in memory.

python examples/average.py step-100.sblob step-200/ step-300.pt --output mean.sblob
"""

import argparse
from contextlib import ExitStack

import numpy as np

import streamblob as sb


def average(sources, target):
    """They may differ in format and sharding. What is not a float is taken from the last."""
    with ExitStack() as stack:
        streams = [stack.enter_context(sb.sync.stream(source, order="name")) for source in sources]
        writer = stack.enter_context(sb.sync.create(target))
        for blobs in zip(*streams, strict=True):
            last = blobs[-1]
            if any((blob.name, blob.info.shape) != (last.name, last.info.shape) for blob in blobs):
                raise ValueError(f"the checkpoints differ: {[blob.info for blob in blobs]}")
            if "float" in last.info.dtype:
                mean = sum(blob.array.astype(np.float64) for blob in blobs) / len(blobs)
                writer.write(last.name, np.asarray(mean).astype(last.array.dtype))
            else:
                writer.write(last.name, last.array)
    return [stream.report for stream in streams]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--output", required=True)
    options = parser.parse_args()
    for source, report in zip(options.sources, average(options.sources, options.output), strict=True):
        print(f"{source}: {'verified' if report.verified else 'not verified'}")
