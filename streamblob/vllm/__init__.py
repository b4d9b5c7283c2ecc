"""The vLLM plugin behind `vllm serve MODEL --load-format streamblob`."""

from __future__ import annotations

import copy
import glob
import logging
import os
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

from .. import Tuning, sync

# Under vLLM's logger, whose messages its users see.
_log = logging.getLogger("vllm.streamblob")
_FOR_STREAM = ("device", "verify", "format", "storage_options")
_FOR_VLLM = ("enable_weights_track",)
_OPTIONS = ("weights", "weights_for", "tuning", *_FOR_STREAM, *_FOR_VLLM)


@cache
def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    register_model_loader("streamblob")(type("StreamBlobLoader", (_Reading, DefaultModelLoader), {}))


class _Reading:
    """Replaces the reading in vLLM's default loader.

    That loader still downloads, goes through a model's secondary weights and checks for missing ones.
    """

    Source: Any
    load_config: Any
    local_expert_ids: set[int] | None
    counter_before_loading_weights: float
    _prepare_weights: Any

    def __init__(self, load_config: Any) -> None:
        self._options = options = load_config.model_loader_extra_config
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ValueError(f"--load-format streamblob has no option {unknown[0]!r}; it has {_OPTIONS}")
        self._for_stream = {name: options[name] for name in _FOR_STREAM if name in options}
        self._for_stream["tuning"] = Tuning(**options.get("tuning", {}))
        as_default = copy.copy(load_config)
        as_default.load_format = "auto"
        as_default.model_loader_extra_config = {name: options[name] for name in _FOR_VLLM if name in options}
        super().__init__(as_default)  # type: ignore[call-arg]

    def download_model(self, model_config: Any) -> None:
        self._locate(self.Source(model_config.model, model_config.revision))

    def _locate(self, source: Any) -> str | list[str]:
        model, patterns = source.model_or_path, source.allow_patterns_overrides
        # A draft model, or a reload from another path, comes with the same options and other weights.
        if "weights" in self._options and self._options.setdefault("weights_for", model) == model:
            weights: str = self._options["weights"]
            return os.path.join(weights, source.subfolder, "") if source.subfolder else weights
        folder = os.path.join(model, source.subfolder or "")
        # Beside Mistral's own files lies the same model under other names, and vLLM prefers the former.
        if (
            os.path.isdir(folder)
            and not patterns
            and not glob.glob("consolidated*.safetensors", root_dir=folder)
        ):
            return str(folder)
        prepared = self._prepare_weights(
            model, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )
        return sorted(prepared[1])

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError("--load-format streamblob cannot rebuild torchao's tensors; use the default")

        def is_used(name: str) -> bool:
            unused = source.is_unused_weight and source.is_unused_weight(name)
            return not unused and not should_skip_weight(name, self.local_expert_ids)

        weights = self._locate(source)
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        with sync.stream(weights, framework="torch", select=is_used, **self._for_stream) as blobs:
            for blob in blobs:
                yield source.prefix + blob.name, blob.array
        if report := blobs.report:
            checked = "verified" if report.verified else "not verified"
            _log.info("streamblob read %.2f GB, %s", report.bytes_read / 1e9, checked)
