"""The vLLM plugin: the load format and the weight-transfer backend that are named `streamblob`."""

from __future__ import annotations

from functools import cache
from typing import Any

from .options import LOAD_FORMAT

# The plugin overrides private methods of vLLM's, which change from one release to the next.
_RELEASES = ("0.32", "0.33", "0.34", "0.35")


@cache
def register() -> None:
    """The entry point, which vLLM calls in each of its processes, whatever the load format."""
    import vllm
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if ".".join(vllm.__version__.split(".")[:2]) in _RELEASES:
        from vllm.distributed.weight_transfer import factory

        from . import headers, loader

        headers.install()
        register_model_loader(LOAD_FORMAT)(loader.StreamBlobLoader)
        factory.WeightTransferEngineFactory.register_engine(
            LOAD_FORMAT, f"{__name__}.receiver", "StreamBlobEngine"
        )
        factory.WeightTransferTrainerFactory.register_engine(
            LOAD_FORMAT, f"{__name__}.trainer", "StreamBlobTrainerEngine"
        )
        return

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(
            f"--load-format {LOAD_FORMAT} works with vLLM {', '.join(_RELEASES)},"
            f" and this is {vllm.__version__}"
        )

    methods = dict.fromkeys(["__init__", *BaseModelLoader.__abstractmethods__], refuse)
    register_model_loader(LOAD_FORMAT)(type("Refusal", (BaseModelLoader,), methods))
