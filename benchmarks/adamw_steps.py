"""The bfloat16 weights of SmolLM2-135M-Instruct after each of some real AdamW steps."""

import inspect

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
# AdamW's first steps move every weight by the whole rate, as those of a run in progress do not.
WARM_UP_STEPS = 8


def snapshots(rate, count):
    """The master weights are float32, and begin spread over their bfloat16 rounding intervals."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    for weight in model.parameters():
        bits = weight.data.view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (weight != 0)
    # Prose that every Python has.
    from pydoc_data.topics import topics

    text = inspect.cleandoc(topics["specialnames"])[: 8 * TOKENS * (WARM_UP_STEPS + count)]
    batches = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids.split(TOKENS, 1)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for step in range(WARM_UP_STEPS + count):
        model(batches[step], labels=batches[step]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= WARM_UP_STEPS:
            yield {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
