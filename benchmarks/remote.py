"""A file of 10,000 tensors over HTTP on loopback, with and without 20 ms added to each request."""

import shutil
import urllib.request

import safetensors.numpy
from cases import MIB, arguments, random_model, scratch, verdict
from server import serving

import streamblob as sb
from streamblob.bench.harness import interleaved

TENSORS, TENSOR_BYTES = 10_000, 200 << 10
READ_BYTES = 4 * MIB


def load(url):
    weights = sb.sync.load(url)
    assert weights.report.verified
    return weights


def download_then_load(url, path):
    with urllib.request.urlopen(url) as response, open(path, "wb") as file:
        shutil.copyfileobj(response, file, MIB)
    weights = safetensors.numpy.load_file(path)
    path.unlink()
    return weights


def main():
    options = arguments(__doc__)
    count = max(1, round(TENSORS * options.scale))
    with scratch(options) as folder, serving(folder) as server:
        sb.sync.save(folder / "model.safetensors", random_model(count * TENSOR_BYTES, TENSOR_BYTES))
        size = (folder / "model.safetensors").stat().st_size
        fast, slow = (f"{server.url}/{speed}/model.safetensors" for speed in ("fast", "slow"))

        load(slow)
        made = server.requests.value
        print(f"{count} tensors, {size / MIB:.0f} MiB, {made} requests")
        rivals = {
            "streamblob, no delay": lambda: load(fast),
            "streamblob, 20 ms": lambda: load(slow),
            "download then load_file, 20 ms": lambda: download_then_load(slow, folder / "copy"),
        }
        undelayed, delayed, downloaded = interleaved(rivals, options.rounds).values()
    verdict("requests over size / read size", made / (size / READ_BYTES), at_most=1.25)
    verdict("throughput with the delay over without", undelayed / delayed, at_least=0.8)
    verdict("speed over download then load_file", downloaded / delayed, at_least=1)


if __name__ == "__main__":
    main()
