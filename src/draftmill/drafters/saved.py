"""Checking a saved drafter's config and tensors. Unlike the engines' loaders, this refuses missing or unknown ones."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, PositiveFloat, TypeAdapter, ValidationError
from torch import Tensor

from draftmill.errors import DrafterFormatError
from draftmill.nn.rope import ROPE_KEYS
from draftmill.target import Shape

_ONLY_IN_ROPE = {"partial_rotary_factor": 1, "truncate": True, "attn_factor": 1, "extrapolation_factor": 1}
_YARN_MAY_LACK = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")

Size = Annotated[int, Field(ge=1, le=2**24)]

MAX_TABLE_ERROR = 0.01
"""The error is a share of a row's length. Rounding to bf16 gives 0.002."""
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class DecoderFields(BaseModel):
    """Holds a decoder's config, with transformers' defaults."""

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    vocab_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    draft_vocab_size: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    layer_types: list[str] = []


def read_rope(fields: DecoderFields, known: Collection[str] = tuple(ROPE_KEYS)) -> dict[str, Any]:
    """Reads the rope's parameters. As in transformers 5, the older key wins."""
    given = {"rope_theta": fields.rope_theta, **fields.rope_parameters, **fields.rope_scaling}
    # On text, the three axes of a multimodal rope all count the same positions.
    given = {key: value for key, value in given.items() if value is not None and not key.startswith("mrope_")}
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in known:
        raise DrafterFormatError(f"its rope is of type {kind:.80}, and those reproduced for it are {', '.join(known)}")
    given.setdefault("original_max_position_embeddings", fields.max_position_embeddings)
    if kind == "yarn" and not given.get("mscale_all_dim") and given.get("mscale") == 1:  # As if neither were given.
        given = {key: value for key, value in given.items() if not key.startswith("mscale")}
    if ("mscale" in given) != ("mscale_all_dim" in given):
        raise DrafterFormatError(
            "its rope has only one of mscale and mscale_all_dim, which each engine reads its own way"
        )
    keys = [key for key in ("rope_theta", *ROPE_KEYS[kind]) if key in given or key not in _YARN_MAY_LACK]
    named = {"rope_type", "type", "original_max_position_embeddings", *keys}
    check_only(given, {key: _ONLY_IN_ROPE.get(key) for key in given.keys() - named})
    return {"rope_type": kind} | {
        key: checked(key, Size if key.endswith("embeddings") else PositiveFloat, given.get(key)) for key in keys
    }


def check_only(given: Mapping[str, Any], only: Mapping[str, Any]) -> None:
    for key, value in only.items():
        if given.get(key, value) != value:
            raise DrafterFormatError(f"it has {key:.80}: {given[key]!s:.80}, which draftmill can't reproduce")


def check_target_depth(flat: Mapping[str, Any], shape: Shape, states: int) -> None:
    """Refuses a drafter whose config says that its target has another number of layers."""
    for key in ("target_num_hidden_layers", "num_target_layers"):
        depth = checked(key, Size | None, flat.get(key))
        counts_states = key == "num_target_layers" and depth == states  # As TorchSpec uses that key.
        if depth not in (None, shape.num_layers) and not counts_states:
            raise DrafterFormatError(
                f"it is for another target: its {key} is {depth}, and this target has {shape.num_layers} layers"
            )


def section(saved: Mapping[str, Any], key: str) -> dict[str, Any]:
    found: dict[str, Any] = checked(key, dict[str, Any], saved.get(key) or {})
    return found


def checked(key: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DrafterFormatError(f"config.json: {key or problem['loc'][0]}: {problem['msg'].lower()}") from None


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
