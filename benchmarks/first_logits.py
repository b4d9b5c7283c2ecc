"""From the call to the first logits: our `from_pretrained`, verified, beside transformers' own. Warm cache.

transformers maps a safetensors file and computes from the page cache, so where the dtype stays it
copies nothing.
"""

import shutil
from functools import partial

import torch
import transformers
from harness import arguments, interleaved, scratch, verdict
from huggingface_hub import snapshot_download

import streamblob as sb
import streamblob.torch
from streamblob.bench.machine import warm_memory

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
MODEL_CLASS = transformers.AutoModelForCausalLM


def first_logits(from_pretrained):
    with torch.inference_mode():
        model = from_pretrained()
        return model, model(torch.arange(8)[None]).logits


def compare(folder, dtype, rounds):
    ours = partial(streamblob.torch.from_pretrained, MODEL_CLASS, folder, dtype=dtype, verify="require")
    theirs = partial(MODEL_CLASS.from_pretrained, folder, dtype=dtype)
    assert torch.equal(first_logits(ours)[1], first_logits(theirs)[1])
    seconds = interleaved(
        {"streamblob, verified": partial(first_logits, ours), "transformers": partial(first_logits, theirs)},
        rounds,
        before=lambda: warm_memory(600 << 20),
    )
    speed = seconds["transformers"] / seconds["streamblob, verified"]
    verdict("speed beside transformers'", speed, at_least=1)


def main():
    options = arguments(__doc__)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for repo in MODELS:
        with scratch(options) as folder:
            cached = snapshot_download(repo, allow_patterns=["model.safetensors", "*config.json"])
            shutil.copytree(cached, folder, dirs_exist_ok=True)
            sb.sync.seal(folder)
            stored = transformers.AutoConfig.from_pretrained(folder).dtype or torch.float32
            for dtype in (torch.bfloat16, torch.float32):
                print(f"{repo}, {stored} to {dtype}:")
                compare(folder, dtype, options.rounds)


if __name__ == "__main__":
    main()
