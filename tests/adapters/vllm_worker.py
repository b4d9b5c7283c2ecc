"""Builds and loads models as a worker of vLLM's does, on a CPU and without kernels."""

import importlib.util
import json
import sys
from pathlib import Path

import torch

# Where scripts/unpack_vllm.py puts it.
_UNPACKED = Path(__file__).parents[2] / ".tools" / "vllm"
IS_AVAILABLE = _UNPACKED.is_dir() or importlib.util.find_spec("vllm") is not None


def prepare(patch):
    """Import vLLM, and return a function from a command line to its configuration."""
    patch.setattr(sys, "path", [*sys.path, str(_UNPACKED)])
    patch.setenv("VLLM_TARGET_DEVICE", "cpu")
    patch.setenv("VLLM_HOST_IP", "127.0.0.1")
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patch.setenv("VLLM_NO_USAGE_STATS", "1")
    from vllm import EngineArgs, ModelRegistry
    from vllm.model_executor.model_loader import base_loader
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # Given the class, vLLM starts no process to inspect it.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    # These ask for CPU kernels or an accelerator, and loading needs neither.
    patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    patch.setattr(torch.accelerator, "empty_cache", lambda: None)
    patch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())

    def configure(model, *flags):
        line = ["--model", str(model), "--skip-tokenizer-init", "--enforce-eager", *flags]
        return EngineArgs.from_cli_args(parser.parse_args(line)).create_engine_config()

    return configure


def save_llama(folder, seed, layers=2, **stated):
    """The weights have a head of their own, whatever the configuration is made to state."""
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 128}
    config = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=64, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    model.config.update(stated)
    model.config.save_pretrained(folder)
    return model.state_dict()


def ours(**options):
    return "--load-format", "streamblob", "--model-loader-extra-config", json.dumps(options, default=str)
