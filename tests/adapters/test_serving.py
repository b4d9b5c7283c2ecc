"""What a server needs: refills, hot swaps, reports, and calls that can be cancelled."""

import asyncio
import threading
import time

import pytest
import torch
import transformers as hf
import trio

import streamblob as sb
from streamblob.torch import aio, from_pretrained, load_module
from tests.adapters.test_pretrained import SIZES, TOKENS, assert_same_model, llama
from tests.loading.test_bridge import wait_for_no_engine
from tests.loading.test_mapped import is_view_of
from tests.sources.web_server import WebServer
from tests.support import assert_same, flip_bit, offset_of


def mixtral(experts=11):
    config = hf.MixtralConfig(num_hidden_layers=1, num_local_experts=experts, num_key_value_heads=2, **SIZES)
    return hf.MixtralForCausalLM(config)


def gpt2(model_class=hf.GPT2LMHeadModel):
    return model_class(hf.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=2, n_positions=8))


@pytest.mark.parametrize("build", [mixtral, gpt2])
@pytest.mark.parametrize("way", ["folder", "numpy", "torch", "state dict"])
def test_a_transformers_model_is_refilled_in_place_from_what_it_saved(tmp_path, build, way):
    (saved := build()).save_pretrained(tmp_path)
    sb.sync.seal(tmp_path)
    model = build()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    sources = {"folder": tmp_path, "state dict": saved.state_dict()}
    report = load_module(model, sources.get(way) or sb.sync.load(tmp_path, framework=way))
    assert_same(model.state_dict(), saved.state_dict())
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    assert (report.verified, report.missing, report.unexpected) == (way != "state dict", (), ())


def test_a_base_models_names_and_old_buffers(tmp_path):
    base, model = gpt2(hf.GPT2Model), gpt2()
    sb.sync.save(tmp_path, {**base.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    load_module(model, tmp_path)
    assert_same(model.transformer.state_dict(), base.state_dict())


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_is_refilled_from_its_published_folder(hub_model):
    expected = hf.AutoModelForCausalLM.from_pretrained(folder := hub_model("distilbert/distilgpt2"))
    load_module(model := hf.GPT2LMHeadModel(expected.config).eval(), folder)
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize("dropped", ["experts.3.", "experts.3.w3", "experts.3.w2"])
def test_an_absent_expert_is_refused_before_anything_is_written(tmp_path, dropped):
    mixtral().save_pretrained(tmp_path)
    weights = sb.sync.load(tmp_path, select=lambda name: dropped not in name)
    model = mixtral()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(sb.MismatchError, match=r"nothing was written.*experts"):
        load_module(model, weights)
    assert_same(model.state_dict(), before)


def test_a_damaged_expert_is_found(tmp_path):
    mixtral().save_pretrained(tmp_path)
    sb.sync.seal(file := tmp_path / "model.safetensors")
    flip_bit(file, offset_of(file, sb.sync.load(file)["model.layers.0.block_sparse_moe.experts.4.w1.weight"]))
    with pytest.raises(sb.ChecksumError):
        load_module(mixtral(), tmp_path)


def test_a_hot_swap_from_a_loaded_training_state(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).bfloat16()

    sb.sync.save(tmp_path / "run.sblob", {"model": (saved := build()).state_dict(), "step": 3})
    weights = sb.sync.load(tmp_path / "run.sblob")
    arrays = dict(weights)
    model = build()
    assert load_module(model, weights, prefix="model", verify="require").verified
    assert_same(model.state_dict(), saved.state_dict())
    assert all(weights[name] is array for name, array in arrays.items())
    with pytest.raises(sb.UnverifiedError):
        load_module(model, saved.state_dict(), verify="require")


def test_a_prefix_and_the_report(tmp_path):
    (saved := llama().eval()).config.save_pretrained(tmp_path)
    state = {"model": saved.state_dict(), "optimizer": {"exp_avg": torch.ones(9999)}, "step": 1}
    sb.sync.save(file := tmp_path / "run.sblob", state)
    with pytest.raises(sb.MismatchError, match=r"no name .* begins with 'ema\.'"):
        from_pretrained(hf.LlamaForCausalLM, file, prefix="ema")
    model = from_pretrained(hf.LlamaForCausalLM, file, prefix="model.")
    assert_same(model.state_dict(), saved.state_dict())
    report = model.streamblob_report
    assert report.verified and report.bytes_delivered == sum(each.nbytes for each in saved.parameters())
    report = from_pretrained(hf.LlamaModel, file, prefix="model.", verify="off").streamblob_report
    assert (report.verified, report.unverified, report.unexpected) == (
        False,
        (str(file),),
        ("lm_head.weight",),
    )


def test_an_old_transformers_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(sb.DeviceError, match=r"transformers 5 or later, and this is transformers 4\.57\.1"):
        from_pretrained(hf.LlamaForCausalLM, tmp_path)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_the_awaited_calls(tmp_path, run):
    llama().save_pretrained(tmp_path)
    expected, threads = hf.LlamaForCausalLM.from_pretrained(tmp_path), set()

    def progress(done, total):
        threads.add(threading.current_thread())

    async def main():
        assert_same_model(
            await aio.from_pretrained(hf.LlamaForCausalLM, tmp_path, progress=progress), expected
        )
        await aio.load_module(model := llama(), tmp_path, progress=progress)
        assert_same(model.state_dict(), expected.state_dict())
        with pytest.raises(sb.UnverifiedError):
            await aio.load_module(model, tmp_path, verify="require")

    run(main)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("call", ["from_pretrained", "load_module"])
@pytest.mark.parametrize("stalls_from", [0, 1], ids=["header", "tensors"])
def test_a_cancel_ends_a_load_whose_server_has_stalled(tmp_path, call, stalls_from):
    (
        model := hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **SIZES | {"vocab_size": 9000}))
    ).save_pretrained(tmp_path)
    stalled, released, asked = threading.Event(), threading.Event(), []

    def script(request):
        if request.file == "model.safetensors":
            asked.append(request)
            if len(asked) > stalls_from:
                stalled.set()
                released.wait(60)
        request.serve()

    async def main():
        first = type(model) if call == "from_pretrained" else model
        task = asyncio.create_task(getattr(aio, call)(first, f"{web.url}/model.safetensors"))
        await asyncio.to_thread(stalled.wait, 60)
        await asyncio.sleep(0.1)
        task.cancel()
        started = time.monotonic()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert time.monotonic() - started < 20

    with WebServer() as web:
        web.files.update({path.name: path.read_bytes() for path in tmp_path.iterdir()})
        web.script = script
        try:
            asyncio.run(main())
            wait_for_no_engine()
        finally:
            released.set()
    assert torch.get_default_dtype() == torch.float32


def test_a_mapped_model_computes_from_its_checked_file(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    sb.sync.seal(file := tmp_path / "model.safetensors")
    model = from_pretrained(hf.AutoModelForCausalLM, tmp_path, mapped=True)
    assert_same_model(model, hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert model.streamblob_report.verified and all(is_view_of(file, each) for each in model.parameters())
    flip_bit(file, offset_of(file, model.lm_head.weight))
    with pytest.raises(sb.ChecksumError, match="embed_tokens"):
        from_pretrained(hf.AutoModelForCausalLM, tmp_path, mapped=True)
