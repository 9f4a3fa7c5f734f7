"""The tensors of a saved drafter. Unlike the engines' loaders, this refuses one that is missing or unknown."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.errors import DrafterFormatError

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MAX_EMBEDDING_ERROR = 0.01
"""As a share of its length. Rounding to bf16 gives 0.002."""

_RENAMED = {
    r"^model\.": "",
    r"^layers\.0\.": "midlayer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
_MAPS = ("d2t", "t2d")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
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
    for problem, names in (("unknown", tensors.keys() - expected), ("missing", expected.keys() - tensors)):
        if names:
            raise DrafterFormatError(f"{problem} tensors: {', '.join(sorted(names)[:8]):.500}")
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape:
            raise DrafterFormatError(
                f"{name} is {list(tensor.shape)}, and the config asks for {list(expected[name].shape)}"
            )
        if name not in _MAPS and tensor.dtype not in _FLOATS:
            raise DrafterFormatError(f"{name} is {tensor.dtype}; quantized drafters can't be read")
        if not tensor.isfinite().all():
            raise DrafterFormatError(f"{name} has values that are not finite")
    model = Eagle3Model(config)
    model.load_state_dict(tensors)
    return model


def _our_name(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)
    return name


def _check_embedding(own: Tensor, targets: Tensor) -> None:
    if own.shape == targets.shape:
        pairs = zip(own.split(4096), targets.split(4096), strict=True)
        squares = sum(torch.stack([a.float() - b.float(), b.float()]).square().sum((1, 2)) for a, b in pairs)
        if (squares := torch.as_tensor(squares))[0] <= MAX_EMBEDDING_ERROR**2 * squares[1]:
            return
    raise DrafterFormatError(
        f"{EMBEDDING} is not the target's: the drafter is for another model, or it trained an embedding of its own, "
        "which SGLang would replace"
    )


def _vocabulary_maps(config: Eagle3Config, d2t: Tensor | None, t2d: Tensor | None) -> dict[str, Tensor]:
    size = config.draft_vocab_size
    if d2t is None and size != config.vocab_size:
        raise DrafterFormatError("missing tensors: d2t")
    d2t = torch.zeros(size, dtype=torch.long) if d2t is None else d2t
    if d2t.shape != (size,) or d2t.is_floating_point():
        raise DrafterFormatError(f"d2t is not {size} whole numbers")
    ids = torch.arange(size) + d2t
    if ids[0] < 0 or ids[-1] >= config.vocab_size or (ids.diff() <= 0).any():
        raise DrafterFormatError("d2t does not hold offsets to rising ids of the target's vocabulary")
    implied = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
    if t2d is not None and not torch.equal(t2d.bool(), implied):
        raise DrafterFormatError("d2t and t2d name different tokens; was it saved without its vocabulary map?")
    return {"d2t": d2t.long(), "t2d": implied}
