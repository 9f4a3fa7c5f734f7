"""The target's embedding and head, read without the rest of the model."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from draftmill.errors import RecipeError, first_line
from draftmill.target.description import Target
from draftmill.target.files import fetch, is_at_hand
from draftmill.target.weight_files import SINGLE_FILE, find_index


def read_embedding(target: Target) -> torch.Tensor:
    """[vocabulary, hidden]"""
    return _read(target, target.profile.embedding_names)


def read_head(target: Target) -> torch.Tensor:
    """[vocabulary, hidden]"""
    return _read(target, _head_names(target))


def read_final_norm(target: Target) -> torch.Tensor | None:
    """[hidden]; None if getting it would mean downloading another shard."""
    files = _files_by_tensor(target)
    name = next((name for name in target.profile.norm_names if name in files), None)
    if name is None or not is_at_hand(target.model, target.hub_revision, files[name]):
        return None
    with safe_open(_required(target, files[name]), "pt") as weights:
        tensor: torch.Tensor = weights.get_tensor(name)
    return tensor


def check_tensor_names(target: Target) -> None:
    """So that training doesn't find them missing after days of generation. It downloads no weights."""
    if target.is_local or find_index(target.model, target.hub_revision):
        files = _files_by_tensor(target)
        for names in (target.profile.embedding_names, _head_names(target)):
            _first_present(target, names, files)


def _head_names(target: Target) -> tuple[str, ...]:
    return target.profile.head_names + (target.profile.embedding_names if target.tied_head else ())


def _first_present(target: Target, names: Sequence[str], files: dict[str, str]) -> str:
    name = next((name for name in names if name in files), None)
    if name is None:
        raise RecipeError(f"target.model: {target.model} has none of the tensors {', '.join(names)}")
    return name


def _read(target: Target, names: Sequence[str]) -> torch.Tensor:
    files = _files_by_tensor(target)
    name = _first_present(target, names, files)
    with safe_open(_required(target, files[name]), "pt") as weights:
        tensor: torch.Tensor = weights.get_tensor(name)
    expected = (target.shape.vocab_size, target.shape.hidden_size)
    if tensor.shape != expected or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise RecipeError(
            f"target.model: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
            f"and training needs it unquantized, of shape {expected}"
        )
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
