"""PEFT's own classes: an adapter on a model that is given, or on the base that it names."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import FormatError, MismatchError
from .._api.small_files import copy_small_files
from ..errors import some_of
from . import for_transformers
from .configs import HUB_ONLY_OPTIONS
from .for_transformers import ADAPTER_CONFIG, parse_config
from .request import Request
from .stub_folder import folder_of, read_required

# An Auto class gives its other options to the base model.
_FOR_ADAPTER = (
    "adapter_name",
    "autocast_adapter_dtype",
    "config",
    "ephemeral_gpu_offload",
    "is_trainable",
    "low_cpu_mem_usage",
)


def is_model(model_class: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in model_class.__mro__)


def model(model_class: Any, request: Request, options: dict[str, Any]) -> Any:
    from peft.utils import save_and_load

    options = dict(options)
    base, is_auto = options.pop("model", None), hasattr(model_class, "_target_peft_class")
    if is_auto == (base is not None):
        raise TypeError(
            "give PeftModel its base as model=; an Auto class loads the base that the adapter names"
        )
    adapter = replace(request, variant=None, use_safetensors=None)
    with adapter.open("peft") as checkpoint:
        config = read_required(checkpoint, ADAPTER_CONFIG)
        tensors = adapter.load(checkpoint)
    if is_auto:
        for_adapter = {name: options.pop(name) for name in _FOR_ADAPTER if name in options}
        base = _base_for(model_class, parse_config(config, ADAPTER_CONFIG), request, options)
        model_class, options = model_class._target_peft_class, for_adapter
    options = {name: value for name, value in options.items() if name not in HUB_ONLY_OPTIONS}
    if request.missing == "error":
        options.setdefault("strict_adapter_check", "error")
    reader = (save_and_load, "safe_load_file")
    with folder_of({ADAPTER_CONFIG: config}, "adapter_model.safetensors", tensors, {}, reader) as folder:
        try:
            return model_class.from_pretrained(base, folder, **options)
        except (RuntimeError, ValueError) as error:
            if "adapter keys" not in str(error) and "size mismatch" not in str(error):
                raise
            message = f"{type(base).__name__} does not fit {some_of(checkpoint.files, 1)}: {error}"
            raise MismatchError(message) from error


def _base_for(auto_class: Any, config: dict[str, Any], request: Request, options: dict[str, Any]) -> Any:
    import transformers
    from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING

    base_class = auto_class._target_class
    if task := config.get("task_type"):
        if MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task) is not auto_class._target_peft_class:
            raise MismatchError(
                f"the adapter is for the task {task!r}, which {auto_class.__name__} is not for"
            )
    else:
        named = config.get("auto_mapping") or {}
        is_known = str(named.get("parent_library")).partition(".")[0] == "transformers"
        base_class = getattr(transformers, str(named.get("base_model_class")), None) if is_known else None
    if not isinstance(base_class, type):
        raise FormatError(f"{ADAPTER_CONFIG} names no class of transformers; use PeftModel, with model=")
    base = for_transformers.named_base(base_class, config, replace(request, prefix=""), options)
    _make_room_for_tokens(base, request, options.get("trust_remote_code", False))
    return base


def _make_room_for_tokens(base: Any, request: Request, trust_remote_code: bool) -> None:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(prefix="streamblob-") as folder:
        copy_small_files(request.source, folder, request.storage_options)
        if Path(folder, "tokenizer_config.json").exists():
            count = len(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))
            if count > base.get_input_embeddings().weight.shape[0]:
                base.resize_token_embeddings(count)
