"""Makes vLLM's questions about a checkpoint go to the weights that will be loaded.

Before it builds a model, vLLM reads the safetensors headers under the model's path, to learn whether a "tied"
head has weights of its own, which layers are quantized, and the dtype. It has no hook for that, so its
function is wrapped. The wrapper passes every call on, but for those made on behalf of our load format.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import _TYPES as _SAFETENSORS_DTYPES
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils import config as vllm_headers
from vllm.transformers_utils.repo_utils import get_model_path

from .. import sync
from .options import LOAD_FORMAT, Options

_CODES = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}
_settings: ContextVar[Any] = ContextVar("settings", default=None)


@contextmanager
def answering(settings: Any) -> Iterator[None]:
    """`settings` is a `LoadConfig` or the `EngineArgs`."""
    if settings.load_format != LOAD_FORMAT:
        yield
        return
    token = _settings.set(settings)
    # It remembers its answers by the model's path alone.
    vllm_headers.checkpoint_has_lm_head.cache_clear()
    try:
        yield
    finally:
        _settings.reset(token)
        vllm_headers.checkpoint_has_lm_head.cache_clear()


def install() -> None:
    function = "get_safetensors_params_metadata"
    theirs = getattr(vllm_headers, function)

    def describe(model: str, *, revision: str | None = None) -> Any:
        options = (settings := _settings.get()) and Options(settings.model_loader_extra_config)
        if not options or not (source := options.weights_of(model) or (os.path.isdir(model) and model)):
            return theirs(model, revision=revision)
        with sync.open(source, **options.for_open()) as checkpoint:
            return {
                name: {
                    "dtype": _CODES.get(getattr(torch, info.dtype, torch.uint8)),
                    "shape": list(info.shape),
                }
                for name, info in checkpoint.tensors.items()
            }

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get(function) is theirs:
            setattr(module, function, describe)
    _wrap(EngineArgs, "create_model_config", _for_the_model)
    _wrap(EngineArgs, "create_engine_config", _for_the_engine)
    # Workers ask again whenever they derive a configuration.
    _wrap(VllmConfig, "__post_init__", lambda config: answering(config.load_config))


def _wrap(owner: type, name: str, context_of: Callable[[Any], AbstractContextManager[None]]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **options: Any) -> Any:
        with context_of(self):
            return method(self, *args, **options)

    setattr(owner, name, wrapped)


def _for_the_model(arguments: Any) -> AbstractContextManager[None]:
    """Settles `weights_for` as vLLM names that model: offline, a hub name becomes its snapshot's path."""
    if arguments.load_format == LOAD_FORMAT and "weights" in (extra := arguments.model_loader_extra_config):
        owner = extra.get("weights_for", arguments.model)
        if hub_constants.HF_HUB_OFFLINE:
            try:
                owner = str(get_model_path(owner, arguments.revision))
            except FileNotFoundError:
                owner = str(get_model_path(owner))  # The revision is not a draft model's.
        arguments.model_loader_extra_config = {**extra, "weights_for": owner}
    return answering(arguments)


@contextmanager
def _for_the_engine(arguments: Any) -> Iterator[None]:
    with answering(arguments):
        yield
    if arguments.load_format == LOAD_FORMAT and "weights" in (extra := arguments.model_loader_extra_config):
        may_be_for_a_draft = arguments.speculative_config is not None
        if not may_be_for_a_draft and not Options(extra).weights_of(arguments.model):
            raise ValueError(
                f"weights_for is {extra['weights_for']!r} and the model is {arguments.model!r},"
                " so weights would not be loaded"
            )
