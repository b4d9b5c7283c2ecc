"""The plugin inside vLLM's own loader and Llama model. Skipped where vLLM is not installed."""

import importlib.util
import shutil

import pytest

import streamblob as sb
from tests.support import assert_same, flip_bit, offset_of

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed", allow_module_level=True)

import torch
import transformers


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Builds and loads a model as a worker does, from a command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        from vllm import EngineArgs, distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model
        from vllm.platforms import current_platform
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        # These ask for CPU kernels or an accelerator, and loading needs neither.
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        patch.setattr(
            "vllm.model_executor.model_loader.base_loader.process_weights_after_loading", lambda *_: None
        )
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        store = f"file://{tmp_path_factory.mktemp('store')}/store"

        def build(folder, *flags):
            line = ["--model", str(folder), "--skip-tokenizer-init", "--enforce-eager", *flags]
            config = EngineArgs.from_cli_args(parser.parse_args(line)).create_engine_config()
            with set_current_vllm_config(config):
                if not distributed.model_parallel_is_initialized():
                    distributed.init_distributed_environment(1, 0, store, 0, "gloo")
                    distributed.initialize_model_parallel()
                return get_model(vllm_config=config), config

        yield build
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def save_llama(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 128}
    config = transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=64, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    return model.state_dict()


def ours(options="{}"):
    return "--load-format", "streamblob", "--model-loader-extra-config", options


def parameters(built):
    return dict(built[0].named_parameters())


@pytest.mark.parametrize("name", ["model.safetensors", "model.sblob"])
def test_parameters_equal_the_default_loaders(build, tmp_path, name):
    weights = save_llama(tmp_path, 0)
    expected = parameters(build(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    sb.sync.save(tmp_path / name, weights)
    options = '{"verify": "require", "tuning": {"read_ahead": 4096}}'
    assert_same(parameters(build(tmp_path, *ours(options))), expected)


@pytest.mark.hub
def test_a_model_named_on_the_hub(build):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_same(parameters(build(name, *ours())), parameters(build(name)))


def test_weights_come_from_a_url_and_only_for_that_model(build, tmp_path, served):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    save_llama(tmp_path / "local", 0)
    sb.sync.save(tmp_path / "far.sblob", save_llama(tmp_path / "far", 1))
    draft = save_llama(tmp_path / "draft", 2)
    model, config = built = build(tmp_path / "local", *ours(f'{{"weights": "{served}/far.sblob"}}'))
    assert_same(parameters(built), parameters(build(tmp_path / "far")))

    config.model_config.model = str(tmp_path / "draft")
    with set_current_vllm_config(config):
        kept = dict(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    assert_same(kept, draft)


def test_secondary_weights_get_their_prefix(build, tmp_path):
    from vllm.model_executor.model_loader import get_model_loader

    first, second = save_llama(tmp_path, 0), save_llama(tmp_path / "audio", 1)
    model, config = build(tmp_path, *ours())
    loader = get_model_loader(config.load_config)
    model.secondary_weights = [loader.Source(str(tmp_path), None, subfolder="audio", prefix="audio.")]
    expected = {**first, **{f"audio.{name}": tensor for name, tensor in second.items()}}
    assert_same(dict(loader.get_all_weights(config.model_config, model)), expected)


def test_damage_stops_the_load(build, tmp_path):
    weights = save_llama(tmp_path, 0)
    sb.sync.save(file := tmp_path / "model.sblob", weights)
    flip_bit(file, offset_of(file, weights["lm_head.weight"]))
    with pytest.raises(sb.ChecksumError, match="lm_head"):
        build(tmp_path, *ours())


def test_vllm_still_notices_a_missing_weight(build, tmp_path):
    weights = save_llama(tmp_path, 0)
    del weights["model.norm.weight"]
    sb.sync.save(tmp_path / "model.sblob", weights)
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        build(tmp_path, *ours())


def test_mistrals_own_files_win_as_in_the_default_loader(build, tmp_path):
    save_llama(tmp_path / "other", 1)
    save_llama(tmp_path / "model", 0)
    shutil.copy(tmp_path / "other/model.safetensors", tmp_path / "model/consolidated.safetensors")
    assert_same(parameters(build(tmp_path / "model", *ours())), parameters(build(tmp_path / "other")))


def test_an_unknown_option_is_refused(build, tmp_path):
    save_llama(tmp_path, 0)
    with pytest.raises(ValueError, match="no option 'verfy'"):
        build(tmp_path, *ours('{"verfy": "off"}'))
