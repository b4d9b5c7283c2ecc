"""Write a model of 512 MiB and run an input through it, with only a few layers in memory at a time.

python examples/layer_by_layer.py
"""

import tempfile
from pathlib import Path

import numpy as np

import streamblob as sb

WIDTH = 1024


def make_layer(number):
    return (np.random.default_rng(number).random((WIDTH, WIDTH), np.float32) - 0.5) / 8


def write_model(path, layers):
    with sb.sync.create(path) as writer:
        for number in range(layers):
            writer.write(f"layers.{number}", make_layer(number))


def forward(path, layers, hidden):
    names = [f"layers.{number}" for number in range(layers)]
    # The next layers are read and checked while this one computes.
    with sb.sync.stream(path, select=names, tuning=sb.Tuning(read_ahead=16 << 20)) as blobs:
        for blob in blobs:
            hidden = np.tanh(hidden @ blob.array)
    return hidden


def main(layers=128):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.sblob")
        write_model(path, layers)
        output = forward(path, layers, np.ones(WIDTH, np.float32))
        print(f"Ran {path.stat().st_size >> 20} MiB of weights; the output begins {output[:3]}")
    return output


if __name__ == "__main__":
    main()
