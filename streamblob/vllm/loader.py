"""The loader that vLLM calls."""

from __future__ import annotations

import copy
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .. import sync
from ..errors import some_of
from . import headers
from .options import Options, within

# Under vLLM's logger, whose messages its users see.
_log = logging.getLogger("vllm.streamblob")


class StreamBlobLoader(DefaultModelLoader):  # type: ignore[misc]
    """Replaces the reading in vLLM's default loader.

    That loader still downloads, goes through a model's secondary weights and checks for missing ones.
    """

    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        self._given_config = load_config
        self._options = Options(load_config.model_loader_extra_config)
        self._model: Any = None
        if warning := self._options.warning():
            _log.warning(warning)
        as_default = copy.copy(load_config)
        as_default.load_format = "auto"
        as_default.model_loader_extra_config = self._options.for_vllm
        super().__init__(as_default)

    def download_model(self, model_config: Any) -> None:
        self._locate(self.Source(model_config.model, model_config.revision))

    def load_model(self, *args: Any, **options: Any) -> Any:
        with headers.answering(self._given_config):
            return super().load_model(*args, **options)

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        self._model = model
        return super().get_all_weights(model_config, model)

    def _locate(self, source: Any) -> Any:
        model, patterns = source.model_or_path, source.allow_patterns_overrides
        if weights := self._options.weights_of(model):
            secondary = source.prefix or source in getattr(self._model, "secondary_weights", ())
            return within(weights, source.subfolder, patterns, secondary=bool(secondary))
        if os.path.isdir(model):
            return within(model, source.subfolder, patterns, secondary=False)
        downloaded = self._prepare_weights(
            model, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )
        return sorted(downloaded[1])

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError("--load-format streamblob cannot rebuild torchao's tensors; use the default")

        def is_used(name: str) -> bool:
            unused = source.is_unused_weight and source.is_unused_weight(name)
            return not unused and not should_skip_weight(name, self.local_expert_ids)

        weights = self._locate(source)
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        with sync.open(weights, **self._options.for_open()) as checkpoint:
            if checkpoint.passed_over:
                _log.info("streamblob passes over %s", some_of(checkpoint.passed_over))
            with checkpoint.stream(framework="torch", select=is_used, **self._options.for_stream) as blobs:
                for blob in blobs:
                    yield source.prefix + blob.name, blob.array
        if report := blobs.report:
            checked = "verified" if report.verified else "not verified"
            _log.info("streamblob read %.2f GB, %s", report.bytes_read / 1e9, checked)
