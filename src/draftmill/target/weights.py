"""The target's embedding and head, read without the rest of the model, and what it does to the head's output."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftmill.errors import RecipeError, first_line
from draftmill.target.description import Target
from draftmill.target.files import fetch, is_at_hand, lacks_weights
from draftmill.target.weight_files import SINGLE_FILE, find_index

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SCALED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_SCALES = ("_scale_inv", "_scale")
"""These follow the weight's name. Both multiply: the first is DeepSeek's FP8, the second compressed-tensors'."""
_PACKED = (".weight_packed", ".qweight", ".weight_zero_point", ".weight_scale_2")


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Applies the soft cap of `Shape.logit_cap`, which the stored final state comes before."""
    return logits if cap is None else cap * (logits / cap).tanh()


def read_embedding(target: Target) -> torch.Tensor:
    """[vocabulary, hidden]"""
    return _read(target, _embedding_names(target))


def read_head(target: Target) -> torch.Tensor:
    """[vocabulary, hidden], with any factor that the model puts on its logits."""
    head = _read(target, _head_names(target))
    scale = target.shape.logit_scale
    return head if scale == 1 else head * scale


def read_final_norm(target: Target, *, may_download: bool = False) -> torch.Tensor | None:
    """[hidden], as stored; None if it has none, or if getting it would mean a download that is not allowed."""
    files = _files_by_tensor(target)
    name = next((name for name in _nested(target.profile.norm_names) if name in files), None)
    if name is None or not (may_download or is_at_hand(target.model, target.hub_revision, files[name])):
        return None
    return _tensor(target, name, files)


def tensor_names(target: Target) -> Collection[str] | None:
    """Gives None if learning them would mean downloading weights."""
    has_list = find_index(target.model, target.hub_revision) or is_at_hand(
        target.model, target.hub_revision, SINGLE_FILE
    )
    return _files_by_tensor(target) if has_list else None


def check_tensor_names(target: Target) -> None:
    """Checks now, so that training doesn't find them missing after days of generation. It downloads no weights."""
    if lacks_weights(target.model) or not (target.is_local or find_index(target.model, target.hub_revision)):
        return
    files = _files_by_tensor(target)
    for names in (_embedding_names(target), _head_names(target)):
        name = _first_present(target, names, files)
        if is_at_hand(target.model, target.hub_revision, files[name]):
            with safe_open(_required(target, files[name]), "pt") as weights:
                stored = weights.get_slice(name)
                _check_readable(target, name, stored[:1].dtype, tuple(stored.get_shape()), files)


def _nested(names: Sequence[str]) -> list[str]:
    """Adds the names that the same tensors have in a base model saved alone, and inside a model that also sees."""
    bare = dict.fromkeys(re.sub(r"^(model\.|language_model\.)+", "", name) for name in names)
    outer = (
        "",
        "model.",
        "language_model.",
        "model.language_model.",
        "model.language_model.model.",
        "thinker.",
        "thinker.model.",
    )
    return list(dict.fromkeys([*names, *(prefix + name for name in bare for prefix in outer)]))


def _embedding_names(target: Target) -> list[str]:
    profile = target.profile
    return _nested(profile.embedding_names) + (_nested(profile.head_names) if target.tied_head else [])


def _head_names(target: Target) -> list[str]:
    profile = target.profile
    return _nested(profile.head_names) + (_nested(profile.embedding_names) if target.tied_head else [])


def _first_present(target: Target, names: Sequence[str], files: dict[str, str]) -> str:
    for name in names:
        if packed := next((n for end in _PACKED if (n := name.removesuffix(".weight") + end) in files), None):
            raise RecipeError(
                f"target.model: {target.model} has {packed}, and a drafter needs that table in floats, or in FP8 or "
                "int8 with plain scales; use a copy that leaves the embedding and the head unquantized"
            )
        if name in files:
            return name
    raise RecipeError(f"target.model: {target.model} has none of the tensors {', '.join(names[:3])}")


def _check_readable(
    target: Target, name: str, dtype: torch.dtype, shape: tuple[int, ...], files: dict[str, str]
) -> None:
    expected = (target.shape.vocab_size, target.shape.hidden_size)
    has_scales = dtype in _SCALED and any(name + end in files for end in _SCALES)
    if shape != expected or not (dtype in _FLOATS or has_scales):
        raise RecipeError(
            f"target.model: {name} is {dtype} of shape {shape}, "
            f"and training needs it unquantized or with its scales, of shape {expected}"
        )


def _read(target: Target, names: Sequence[str]) -> torch.Tensor:
    files = _files_by_tensor(target)
    name = _first_present(target, names, files)
    table = _tensor(target, name, files)
    _check_readable(target, name, table.dtype, tuple(table.shape), files)
    if table.dtype in _FLOATS:
        return table
    scales = _tensor(target, next(name + end for end in _SCALES if name + end in files), files)
    return _dequantized(table, scales.float(), getattr(torch, target.dtype))


def _dequantized(table: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`scales` has one number for the whole table, for each row, or for each block. The last blocks may be short."""
    scales = scales if scales.dim() == 2 else scales.reshape(-1, 1)
    rows, columns = (
        torch.arange(n) // _block_size(n, count) for n, count in zip(table.shape, scales.shape, strict=True)
    )
    parts = zip(table.split(4096), rows.split(4096), strict=True)  # So that no fp32 copy of the whole is made.
    return torch.cat([(part.float() * scales[at][:, columns]).to(dtype) for part, at in parts])


def _block_size(length: int, blocks: int) -> int:
    least = -(-length // blocks)
    power_of_two = 1 << (least - 1).bit_length()
    return power_of_two if -(-length // power_of_two) == blocks else least


def _tensor(target: Target, name: str, files: dict[str, str]) -> torch.Tensor:
    with safe_open(_required(target, files[name]), "pt") as weights:
        tensor: torch.Tensor = weights.get_tensor(name)
    return tensor


def _files_by_tensor(target: Target) -> dict[str, str]:
    try:
        if index := find_index(target.model, target.hub_revision):
            return dict(json.loads(index.read_bytes())["weight_map"])
        with safe_open(_required(target, SINGLE_FILE), "pt") as weights:
            return dict.fromkeys(weights.keys(), SINGLE_FILE)
    except (ValueError, KeyError, SafetensorError) as error:
        raise RecipeError(f"target.model: the weights of {target.model} are damaged: {first_line(error)}") from None


def _required(target: Target, name: str) -> Path:
    path = fetch(target.model, target.hub_revision, name)
    if path is None:
        raise RecipeError(f"target.model: {target.model} has no {name}")
    return path
