"""A load beside a Python thread that never lets go of the GIL unasked, as in a busy server. No target."""

import threading

import safetensors.numpy
from harness import MIB, always_fresh_pages, arguments, interleaved, scratch

import streamblob as sb
from streamblob.bench.machine import warm_memory
from streamblob.bench.model import write_model


def beside_busy_thread(load):
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        return load()
    finally:
        stop.set()
        thread.join()


def main():
    options = arguments(__doc__)
    always_fresh_pages()
    with scratch(options) as folder:
        nbytes = write_model(folder, int(2048 * MIB * options.scale)).bytes_delivered
        loads = {
            "streamblob, verified": lambda: sb.sync.load(folder, verify="require"),
            "safetensors.numpy": lambda: list(map(safetensors.numpy.load_file, folder.glob("*.safetensors"))),
        }
        busy = {f"{name}, busy": lambda load=load: beside_busy_thread(load) for name, load in loads.items()}
        print(f"To the host, warm, {nbytes / 1e9:.2f} GB:")
        seconds = interleaved(loads | busy, options.rounds, before=lambda: warm_memory(nbytes))
    for name in loads:
        alone, beside = (nbytes / seconds[key] / 1e9 for key in (name, f"{name}, busy"))
        print(f"{name}: {alone:.2f} GB/s alone, {beside:.2f} beside a busy thread ({beside / alone:.2f}x)")


if __name__ == "__main__":
    main()
