"""A file of 10,000 tensors over HTTP on loopback, with and without 20 ms added to each request."""

import multiprocessing
import re
import shutil
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import safetensors.numpy
from harness import MIB, arguments, interleaved, random_model, scratch, verdict

import streamblob as sb

TENSORS, TENSOR_BYTES = 10_000, 200 << 10
DELAY_SECONDS = 0.02
READ_BYTES = 4 * MIB


def serve(folder, port, requests):
    """In a process of its own, so that it does not share the loader's GIL. /slow/ adds the delay."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            with requests.get_lock():
                requests.value += 1
            _, speed, name = self.path.split("/")
            time.sleep(DELAY_SECONDS if speed == "slow" else 0)
            if not (folder / name).exists():
                return self.send_error(404)
            size = (folder / name).stat().st_size
            ranged = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, end = (int(ranged[1]), min(size, int(ranged[2]) + 1)) if ranged else (0, size)
            self.send_response(206 if ranged else 200)
            self.send_header("Content-Length", str(end - start))
            if ranged:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.end_headers()
            with open(folder / name, "rb") as file:
                self.connection.sendfile(file, start, end - start)

        def log_message(self, *arguments):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    port.put(server.server_port)
    server.serve_forever()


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
    with scratch(options) as folder:
        sb.sync.save(folder / "model.safetensors", random_model(count * TENSOR_BYTES, TENSOR_BYTES))
        size = (folder / "model.safetensors").stat().st_size
        context = multiprocessing.get_context("spawn")
        port, requests = context.Queue(), context.Value("i", 0)
        context.Process(target=serve, args=(folder, port, requests), daemon=True).start()
        root = f"http://127.0.0.1:{port.get()}"
        fast, slow = (f"{root}/{speed}/model.safetensors" for speed in ("fast", "slow"))

        load(slow)
        made = requests.value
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
