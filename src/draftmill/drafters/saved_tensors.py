"""Checking a saved drafter's tensors. Unlike the engines' loaders, this refuses one that is missing or unknown."""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftmill.errors import DrafterFormatError

MAX_TABLE_ERROR = 0.01
"""As a share of its length. Rounding to bf16 gives 0.002."""
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_tensors(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for problem, names in (("unknown", tensors.keys() - expected), ("missing", expected.keys() - tensors)):
        if names:
            raise DrafterFormatError(f"{problem} tensors: {', '.join(sorted(names)[:8]):.500}")
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape:
            raise DrafterFormatError(
                f"{name} is {list(tensor.shape)}, and the config asks for {list(expected[name].shape)}"
            )
        if expected[name].is_floating_point() and tensor.dtype not in _FLOATS:
            raise DrafterFormatError(f"{name} is {tensor.dtype}; quantized drafters can't be read")
        if not tensor.isfinite().all():
            raise DrafterFormatError(f"{name} has values that are not finite")


def is_same_table(own: Tensor, targets: Tensor) -> bool:
    """Tells whether a drafter's copy of the embedding or the head is the target's, but for rounding."""
    if own.shape != targets.shape:
        return False
    pairs = zip(own.split(4096), targets.split(4096), strict=True)
    squares = torch.stack([torch.stack([a.float() - b.float(), b.float()]).square().sum((1, 2)) for a, b in pairs]).sum(
        0
    )
    return bool(squares[0] <= MAX_TABLE_ERROR**2 * squares[1])


def read_vocabulary(size: int, target_size: int, d2t: Tensor | None, t2d: Tensor | None) -> Tensor:
    """Gives the rising target ids that the saved maps name: [size]."""
    if d2t is None and size != target_size:
        raise DrafterFormatError("missing tensors: d2t")
    d2t = torch.zeros(size, dtype=torch.long) if d2t is None else d2t
    if d2t.shape != (size,) or d2t.is_floating_point():
        raise DrafterFormatError(f"d2t is not {size} whole numbers")
    ids = torch.arange(size) + d2t
    if ids[0] < 0 or ids[-1] >= target_size or (ids.diff() <= 0).any():
        raise DrafterFormatError("d2t does not hold offsets to rising ids of the target's vocabulary")
    implied = torch.zeros(target_size, dtype=torch.bool).index_fill_(0, ids, True)
    if t2d is not None and not torch.equal(t2d.bool(), implied):
        raise DrafterFormatError("d2t and t2d name different tokens; was it saved without its vocabulary map?")
    return ids
