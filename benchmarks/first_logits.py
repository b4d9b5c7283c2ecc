"""From the call to the first logits: our `from_pretrained`, verified, beside transformers' own.

A first call in a process also imports the model's code, while we read. transformers maps a safetensors
file and computes from the page cache, so where the dtype stays it copies nothing. With `disable_mmap`
it reads the file into memory of its own, as we do unless `mapped` is set.
"""

import gc
import shutil
from functools import partial

import torch
import transformers
from cases import arguments, scratch, verdict
from huggingface_hub import snapshot_download

import streamblob as sb
import streamblob.torch
from streamblob.bench.harness import Fresh, interleaved, set_cache
from streamblob.bench.machine import warm_memory

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
MODEL_CLASS = transformers.AutoModelForCausalLM
FRESH_BYTES = 600 << 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THEIRS = partial(MODEL_CLASS.from_pretrained, device_map=None if DEVICE == "cpu" else DEVICE)
OURS = partial(streamblob.torch.from_pretrained, MODEL_CLASS, device=DEVICE, verify="require")
LOADERS = {
    "streamblob": OURS,
    "mapped": partial(OURS, mapped=True),
    "transformers": THEIRS,
    "disable_mmap": partial(THEIRS, disable_mmap=True),
}


def first_logits(loader, folder, dtype):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with torch.inference_mode():
        model = LOADERS[loader](folder, dtype=dtype)
        return model, model(torch.arange(8, device=DEVICE)[None]).logits.cpu()


def call(loader, folder, dtype):
    return partial(first_logits, loader, folder, dtype)


def medians(loaders, folder, dtype, rounds):
    """For each way to call, its name and the seconds of each loader."""
    ours, theirs = (first_logits(loader, folder, dtype)[1] for loader in loaders[:2])
    assert torch.equal(ours, theirs)
    files = [str(folder / "model.safetensors")]
    gc.collect()  # Pages that a dropped model still maps cannot be evicted.
    for cache in ("cold", "warm"):
        fresh = partial(Fresh, call, files=files, cache=cache, nbytes=FRESH_BYTES)
        rivals = {loader: fresh(loader, folder, dtype) for loader in loaders}
        yield f"first call, {cache}", *interleaved(rivals, rounds).values()
    rivals = {loader: call(loader, folder, dtype) for loader in loaders}
    seconds = interleaved(rivals, rounds, lambda: (set_cache(files, "warm"), warm_memory(FRESH_BYTES)))
    yield "later call, warm", *seconds.values()


def owned(folder, stored, rounds):
    loaders = ("streamblob", "transformers", "disable_mmap")
    for dtype in (torch.bfloat16, torch.float32):
        print(f"  To {dtype}:")
        for case, ours, theirs, unmapped in medians(loaders, folder, dtype, rounds):
            verdict(case, theirs / ours, at_least=1)
            print(f"       against disable_mmap: {unmapped / ours:.2f}x", flush=True)


def mapped(folder, stored, rounds):
    print("  With mapped=True:")
    for case, ours, theirs in medians(("mapped", "transformers"), folder, stored, rounds):
        target = 1 if case.startswith("first") else 0.85
        verdict(case, theirs / ours, at_least=target)


def main():
    options = arguments(__doc__, [owned, mapped] if DEVICE == "cpu" else [owned])
    print(f"On the {DEVICE}.")
    for repo in MODELS:
        with scratch(options) as folder:
            cached = snapshot_download(repo, allow_patterns=["model.safetensors", "*config.json"])
            shutil.copytree(cached, folder, dirs_exist_ok=True)
            sb.sync.seal(folder)
            stored = transformers.AutoConfig.from_pretrained(folder).dtype or torch.float32
            print(f"{repo}, stored as {stored}:")
            for case in options.cases:
                case(folder, stored, options.rounds)


if __name__ == "__main__":
    main()
