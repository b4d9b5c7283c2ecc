"""Which of a checkpoint's tensors this rank's model would throw away, so that they need not be read."""

from __future__ import annotations

import re
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.ep_weight_filter import parse_expert_id
from vllm.model_executor.models.utils import PPMissingLayer

_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")


class Unused:
    """The names that belong to other pipeline stages or, for a draft model, to its target.

    A model's `load_weights` may rename anything, so a name that is in doubt is read.
    """

    def __init__(self, model: Any, model_config: Any) -> None:
        self._mapper = getattr(model, "hf_to_vllm_mapper", None)
        # A tied head, or a classifier made from one, may be loaded from the name of another stage's module.
        is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", True)
        ends_too = model_config.runner_type == "generate" and not is_tied
        self._elsewhere = tuple(
            f"{name}."
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, PPMissingLayer) and (ends_too or name.rpartition(".")[2].isdigit())
        )
        # Layers that predict further tokens are saved in the target's files, numbered on from its own.
        self._first_layer = getattr(getattr(model, "model", None), "mtp_start_layer_idx", 0)

    def __contains__(self, name: str) -> bool:
        if self._first_layer and (layer := _LAYER.match(name)):
            return int(layer[1]) < self._first_layer
        if self._elsewhere and self._mapper:
            name = self._mapper.map_name(name) or ""
        return name.startswith(self._elsewhere)


def local_experts(model: Any) -> set[int] | None:
    """The experts that some layer on this rank has room for; None if that may be any."""
    maps = [module._expert_map for module in model.modules() if isinstance(module, RoutedExperts)]
    has_plain_experts = any(parse_expert_id(name) is not None for name, _ in model.named_parameters())
    if not maps or has_plain_experts or any(each is None for each in maps):
        return None
    return {expert for each in maps for expert, slot in enumerate(each.tolist()) if slot >= 0}
