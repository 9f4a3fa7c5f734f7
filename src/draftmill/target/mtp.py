"""The multi-token-prediction head that some targets come with: a drafter that costs nothing to make."""

import json
import re
from dataclasses import dataclass

from draftmill.target.description import Target
from draftmill.target.files import fetch
from draftmill.target.weights import tensor_names

_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_UNDER_ITS_OWN_NAME = re.compile(r"(^|\.)mtp\.fc\.")
"""Qwen3-Next and Qwen3.5 keep it so, and the first has no key for it in its config."""


@dataclass(frozen=True)
class MtpHead:
    declared_by: str | None
    """The key of the config that counts its layers."""
    has_weights: bool

    @property
    def description(self) -> str:
        if self.has_weights:
            return (
                "the target has an MTP head of its own, which needs no training. `draftmill bench` serves it, "
                "before a run or beside the run's drafters"
            )
        return (
            f"the target's config declares an MTP head by {self.declared_by}, and its weights have none, as after "
            "fine-tuning with transformers. It can't be served with one; its base model's may still fit"
        )


def find_mtp_head(target: Target) -> MtpHead | None:
    """Reads the config and the names of the tensors. It downloads no weights."""
    file = fetch(target.model, target.hub_revision, "config.json")
    config = json.loads(file.read_bytes()) if file else {}
    text = config | (config.get("text_config") or {})
    key = next((key for key in _COUNT_KEYS if text.get(key)), None)
    if key is None and not target.family.has_undeclared_mtp:
        return None
    names = tensor_names(target)
    if names is None:  # It has one file, which a run downloads before it serves anything.
        return MtpHead(key, has_weights=True) if key else None
    as_next_layer = re.compile(rf"(^|\.)layers\.{target.shape.num_layers}\.eh_proj\.")  # As in DeepSeek and GLM.
    has_weights = any(_UNDER_ITS_OWN_NAME.search(name) or as_next_layer.search(name) for name in names)
    return MtpHead(key, has_weights) if key or has_weights else None


def has_mtp_head(target: Target) -> bool:
    head = find_mtp_head(target)
    return head is not None and head.has_weights
