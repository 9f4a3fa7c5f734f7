"""The tensors of a saved drafter. Unlike the engines' loaders, this refuses one that is missing or unknown."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.saved_tensors import check_tensors, is_same_table, read_vocabulary
from draftmill.errors import DrafterFormatError

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_RENAMED = {
    r"^model\.": "",
    r"^layers\.0\.": "midlayer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# speculators' copies of the target's weights, which only its loss reads.
_TEACHERS = ("verifier_norm.weight", "verifier_lm_head.weight")


def decode_weights(config: Eagle3Config, saved: Mapping[str, Tensor], embedding: Tensor | None = None) -> Eagle3Model:
    """`embedding` is the target's, for a drafter that brings one."""
    tensors = {_our_name(name): tensor for name, tensor in saved.items() if name not in _TEACHERS}
    if len(tensors) < len(saved.keys() - _TEACHERS):
        raise DrafterFormatError("it has a tensor under two names")
    if embedding is not None and EMBEDDING in tensors:
        _check_embedding(tensors.pop(EMBEDDING), embedding)
    tensors |= _vocabulary_maps(config, tensors.get("d2t"), tensors.get("t2d"))
    with torch.device("meta"):  # So that a wrong size in the config costs no memory.
        expected = Eagle3Model(config).state_dict()
    check_tensors(tensors, expected)
    model = Eagle3Model(config)
    model.load_state_dict(tensors)
    return model


def _our_name(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)
    return name


def _check_embedding(own: Tensor, targets: Tensor) -> None:
    if is_same_table(own, targets):
        return
    raise DrafterFormatError(
        f"{EMBEDDING} is not the target's: the drafter is for another model, or it trained an embedding of its own, "
        "which SGLang would replace"
    )


def _vocabulary_maps(config: Eagle3Config, d2t: Tensor | None, t2d: Tensor | None) -> dict[str, Tensor]:
    ids = read_vocabulary(config.draft_vocab_size, config.vocab_size, d2t, t2d)
    drafted = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids)), "t2d": drafted}
