"""How much a process grows while `load_module` fills a model of 2 GiB in place."""

import torch
from cases import MIB, arguments, random_model, scratch, verdict

import streamblob as sb
from streamblob._tuning import Sizes
from streamblob.bench.harness import growth_mib, in_fresh_process
from streamblob.bench.limits import read_files
from streamblob.torch import load_module


def module_for(path, dtype):
    with sb.sync.open(path) as checkpoint:
        shapes = [info.shape for info in checkpoint.tensors.values()]
    module = torch.nn.Module()
    module.layers = torch.nn.ModuleList(torch.nn.Module() for _ in shapes)
    for layer, shape in zip(module.layers, shapes, strict=True):
        layer.weight = torch.nn.Parameter(torch.ones(shape, dtype=dtype))
    return module


def growth_of_load(path, dtype):
    module = module_for(path, dtype)
    read_files([path], 4)  # Into the page cache: a cold load has more workers, and a pool to match.
    return growth_mib(lambda: load_module(module, path, verify="require"))


def main():
    options = arguments(__doc__)
    sizes = Sizes.of(None)
    pool = sizes.buffers * sizes.buffer_size / MIB
    with scratch(options) as folder:
        path = folder / "model.safetensors"
        nbytes = sb.sync.save(path, random_model(2048 * MIB * options.scale)).bytes_delivered
        print(f"{nbytes // MIB} MiB of float32; the staging pool has {pool:.0f} MiB")
        for dtype in (torch.float32, torch.bfloat16):
            growth = in_fresh_process(growth_of_load, path, dtype)
            verdict(f"growth, into {dtype}", growth, at_most=round(1.1 * pool), unit=" MiB")


if __name__ == "__main__":
    main()
