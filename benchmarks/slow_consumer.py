"""How much a process grows while it streams 2 GiB, in 16 MiB tensors, to a slow consumer."""

import time

import trio
from cases import MIB, arguments, random_model, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import growth_mib, in_fresh_process

# Far slower than the readers, which therefore stay as far ahead as they may.
SECONDS_PER_TENSOR = 0.05


def blocking(path):
    with sb.sync.stream(path, verify="require") as blobs:
        for _ in blobs:
            time.sleep(SECONDS_PER_TENSOR)


def under_trio(path):
    async def consume():
        async with sb.stream(path, verify="require") as blobs:
            async for _ in blobs:
                await trio.sleep(SECONDS_PER_TENSOR)

    trio.run(consume)


def growth_of(consume, path):
    return growth_mib(lambda: consume(path))


def main():
    options = arguments(__doc__)
    with scratch(options) as folder:
        for suffix, consume in (("sblob", under_trio), ("safetensors", blocking)):
            path = folder / f"model.{suffix}"
            nbytes = sb.sync.save(path, random_model(2048 * MIB * options.scale)).bytes_delivered
            growth = in_fresh_process(growth_of, consume, path)
            what = f"growth over {nbytes // MIB} MiB of .{suffix}, {consume.__name__.replace('_', ' ')}"
            verdict(what, growth, at_most=400, unit=" MiB")
            path.unlink()


if __name__ == "__main__":
    main()
