"""Making a transformers model read a tree of tokens in one pass."""

from collections.abc import Sequence
from typing import Any

import torch


def tree_inputs(model: Any, parents: Sequence[int], cached: int) -> dict[str, Any]:
    """Each token sits one place after its parent, and sees the `cached` tokens, its ancestors and itself."""
    lineage = torch.eye(len(parents), dtype=torch.bool)
    for index, parent in enumerate(parents):
        if parent >= 0:
            lineage[index] |= lineage[parent]
    positions = cached + lineage.sum(-1) - 1
    sees = torch.cat([lineage.new_ones(len(parents), cached), lineage], dim=-1)  # [tree, cached + tree]

    def additive(visible: torch.Tensor) -> torch.Tensor:
        hidden = torch.finfo(model.dtype).min
        return torch.zeros(visible.shape, dtype=model.dtype).masked_fill(~visible, hidden)[None, None].to(model.device)

    mask: Any = additive(sees)
    config = model.config.get_text_config()
    if window := getattr(config, "sliding_window", None):  # transformers applies none to a mask that it is given.
        near = additive(sees & (positions[:, None] - torch.cat([torch.arange(cached), positions]) < window))
        mask = {"full_attention": mask, "sliding_attention": near} if getattr(config, "layer_types", None) else near
    return {"attention_mask": mask, "position_ids": positions[None].to(model.device)}
