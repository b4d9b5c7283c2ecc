"""`from_pretrained`: transformers builds, renames, fuses and ties; streamblob brings the tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch

from .. import MismatchError, TensorInfo, Tuning, sync
from ..errors import some_of
from .arrivals import Arrivals, Arriving, in_asking_order
from .configs import Home, as_our_source, home_of, read_config, read_generation_config

# A process's first model takes seconds to import and build, in which this much can be read.
_WHILE_BUILDING = Tuning(read_ahead=2 << 30)


def from_pretrained(
    model_class: Any,
    source: Any,
    *,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    missing: Literal["error", "ignore"] = "error",
    verify: Literal["auto", "require", "off"] = "auto",
    tuning: Tuning | None = None,
    progress: Callable[[int, int], None] | None = None,
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """The model that `model_class.from_pretrained` would return, from weights in any format, checked.

    Args:
        model_class: a transformers model class or Auto class.
        source: as for `streamblob.load`, with config.json beside the weights; or a hub repository's name.
        device: for the whole model. As in transformers, any but the CPU needs accelerate.
        missing: `"ignore"` leaves weights that the checkpoint lacks, such as a new head, freshly initialised.
        options: for transformers, such as `config`, `revision`, `attn_implementation` or `num_labels`.

    Raises:
        MismatchError: weights are missing or have the wrong shape.
        StreamBlobError: as for `streamblob.load`.
    """
    if missing not in ("error", "ignore"):
        raise ValueError(f'missing must be "error" or "ignore", not {missing!r}')
    if options.get("variant"):
        raise ValueError("in place of variant=, give the variant's file or index as the source")
    source, storage_options = as_our_source(source, storage_options, options)
    place = torch.device("cpu" if device is None else device)
    if place.type != "cpu":
        options.setdefault("device_map", place)
    dtype = options.get("torch_dtype", dtype) if dtype == "auto" else dtype
    spare_bytes = (tuning or Tuning()).read_ahead
    reading: dict[str, Any] = {"framework": "torch", "verify": verify, "tuning": tuning}
    reading["device"] = place if place.type == "cuda" else "cpu"

    with ExitStack() as stack:
        opened = sync.open(source, verify=verify, format=format, storage_options=storage_options)
        checkpoint = stack.enter_context(opened)
        if tuning is None and not _may_shrink(checkpoint.tensors, dtype, options):
            reading["tuning"] = _WHILE_BUILDING
        # Reading starts here, and goes on while the model is built.
        names = in_asking_order(checkpoint.tensors)
        blobs = stack.enter_context(checkpoint.stream(select=names, progress=progress, **reading))
        arrivals = Arrivals(blobs, lambda name: checkpoint.load(select=[name], **reading)[name], spare_bytes)
        state = {name: Arriving(info, arrivals) for name, info in checkpoint.tensors.items()}
        home = stack.enter_context(home_of(checkpoint, source, storage_options))
        try:
            model, info = _build(model_class, home, state, dtype, options)
        finally:
            if arrivals.error:
                raise arrivals.error from None

    problems = []
    if info["missing_keys"] and missing == "error":
        problems.append(
            f"missing from the checkpoint: {some_of(sorted(info['missing_keys']))}"
            ' (missing="ignore" leaves them freshly initialised)'
        )
    if info["mismatched_keys"] and not options.get("ignore_mismatched_sizes"):
        name, stored, wanted = min(info["mismatched_keys"])
        more = f", and {count} more do not fit" if (count := len(info["mismatched_keys"]) - 1) else ""
        problems.append(f"{name!r} has shape {tuple(wanted)} and the checkpoint's is {tuple(stored)}{more}")
    if problems:
        raise MismatchError(
            f"{type(model).__name__} does not fit {some_of(checkpoint.files, 1)}: {'; '.join(problems)}"
        )
    model.name_or_path = model.config.name_or_path = home.path if home and not home.is_temporary else ""
    return (model, info) if options.get("output_loading_info") else model


def _may_shrink(tensors: Mapping[str, TensorInfo], dtype: Any, options: Mapping[str, Any]) -> bool:
    """Whether the model may need less memory than its weights as they are stored."""
    if options.get("quantization_config") or not tensors:
        return True
    wanted = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    largest = max(tensors.values(), key=lambda info: info.nbytes)
    return wanted is not None and getattr(wanted, "itemsize", 0) < largest.element_size


def _build(
    model_class: Any, home: Home | None, state: dict[str, Arriving], dtype: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    config, unused = read_config(model_class, home, options)
    if not issubclass(model_class, torch.nn.Module):
        model_class, config = _behind(model_class, config, options.get("trust_remote_code"))
    # Misshapen weights are refused by the caller, in one message with the missing ones.
    unused |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "dtype": dtype}
    model, info = model_class.from_pretrained(None, config=config, state_dict=state, **unused)
    if home and model.can_generate() and not options.get("generation_config"):
        model.generation_config = read_generation_config(home, options)
    return model, info


def _behind(auto_class: Any, config: Any, trust_remote_code: bool | None) -> tuple[Any, Any]:
    """The class that an Auto class picks, and its configuration. Auto classes take no state dict."""
    usual = auto_class._model_mapping.get(type(config), None)
    if getattr(usual, "config_class", None) is type(config) and not hasattr(config, "auto_map"):
        return usual, config
    # A choice of several classes, one part of a composite model, or a repository's own code.
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    return type(model), config if type(model.config) is type(config) else config.get_text_config()
