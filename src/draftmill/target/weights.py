"""The target's embedding and head, read without the rest of the model."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from draftmill.errors import RecipeError
from draftmill.target.description import Target
from draftmill.target.files import fetch

# Whole names, because a vision tower has look-alikes.
EMBEDDING_NAMES = (
    "model.embed_tokens.weight",
    "language_model.model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
)
HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


def read_embedding(target: Target) -> torch.Tensor:
    """[vocabulary, hidden]"""
    return _read(target, EMBEDDING_NAMES)


def read_head(target: Target) -> torch.Tensor:
    """[vocabulary, hidden]"""
    return _read(target, HEAD_NAMES + EMBEDDING_NAMES if target.tied_head else HEAD_NAMES)


def _read(target: Target, names: Sequence[str]) -> torch.Tensor:
    files = _files_by_tensor(target)
    name = next((name for name in names if name in files), None)
    if name is None:
        raise RecipeError(f"target.model: {target.model} has none of the tensors {', '.join(names)}")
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
    if index := fetch(target.model, target.hub_revision, "model.safetensors.index.json"):
        return dict(json.loads(index.read_bytes())["weight_map"])
    with safe_open(_required(target, "model.safetensors"), "pt") as weights:
        return dict.fromkeys(weights.keys(), "model.safetensors")


def _required(target: Target, name: str) -> Path:
    path = fetch(target.model, target.hub_revision, name)
    if path is None:
        raise RecipeError(f"target.model: {target.model} has no {name}")
    return path
