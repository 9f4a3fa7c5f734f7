"""The saved drafter that `training.init` names: a folder, or a hub id with an optional @revision."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from torch import Tensor

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, decode_config, is_speculators, layer_ids
from draftmill.drafters.eagle3.saved_weights import decode_weights
from draftmill.engines.sglang.layers import layers_of_sglang_ids
from draftmill.errors import DrafterFormatError, first_line
from draftmill.recipe import ExtractionSettings, Recipe
from draftmill.target import Target, defaults
from draftmill.target.files import fetch, folder_revision
from draftmill.target.weights import INDEX_FILE, SINGLE_FILE, read_embedding

MAX_JSON_BYTES = 10_000_000


@dataclass(frozen=True)
class WarmStart:
    model: str
    revision: str
    """The hub's commit, or a digest of the folder's config and weights."""
    config: Eagle3Config
    doubt: str | None = None

    def load(self, target: Target) -> Eagle3Model:
        with _naming(self.model):
            files = {SINGLE_FILE: fetch(self.model, self.revision, SINGLE_FILE)}
            if not files[SINGLE_FILE] and (index := fetch(self.model, self.revision, INDEX_FILE)):
                files = {name: fetch(self.model, self.revision, name) for name in _shard_names(index)}
            tensors: dict[str, Tensor] = {}
            for name, file in files.items():
                if file is None:
                    raise DrafterFormatError(f"it has no {name}, and pickled weights are never loaded")
                try:
                    tensors |= safetensors.torch.load_file(file)
                except (SafetensorError, OSError) as error:
                    raise DrafterFormatError(f"{name} is damaged: {first_line(error)}") from None
            return decode_weights(self.config, tensors, read_embedding(target))


def warm_start(init: str, target: Target) -> WarmStart:
    """It downloads no weights."""
    with _naming(init):
        model, revision, file = _locate(init)
        saved, shape = _json_object(file), target.shape
        config = decode_config(saved, _layers(saved, target))
        for size in ("hidden_size", "vocab_size"):
            if (own := getattr(config, size)) != getattr(shape, size):
                raise DrafterFormatError(f"its {size} is {own}, and the target's {getattr(shape, size)}")
        # No rope that is read depends on it, and an engine refuses a drafter that covers less than the target.
        config = replace(config, context_length=max(config.context_length, shape.context_length))
        return WarmStart(model, revision, config, _doubt(saved, config))


def load_start(init: str, revision: str, target: Target) -> Eagle3Model:
    if (start := warm_start(init, target)).revision != revision:
        raise DrafterFormatError(f"training.init: {init} has changed since the run began; run again")
    return start.load(target)


def overruled(recipe: Recipe, start: WarmStart) -> list[str]:
    """What a user should know of how the saved drafter was taken."""
    config, training = start.config, recipe.training
    given_and_taken = {
        "extraction.layers": (recipe.extraction.layers, tuple(config.layers)),
        "training.draft_vocab_size": (training.draft_vocab_size, config.draft_vocab_size),
        "training.attention": (training.attention, "mla" if config.mla else "llama"),
    }
    for norm in sorted({"fc_norm", "norm_output"} & training.model_fields_set):
        given_and_taken[f"training.{norm}"] = getattr(training, norm), getattr(config, norm)
    notes = [
        f"{key} is {taken}, as in {start.model}, and not {given}"
        for key, (given, taken) in given_and_taken.items()
        if given not in (None, taken)
    ]
    if training.attention_width:
        notes.append(f"training.attention_width is not used: {start.model} has {config.num_heads} heads")
    return [*notes, start.doubt] if start.doubt else notes


@contextmanager
def _naming(init: str) -> Iterator[None]:
    try:
        yield
    except DrafterFormatError as error:
        raise DrafterFormatError(f"training.init: {init}: {error}") from None


def _locate(init: str) -> tuple[str, str, Path]:
    """The model, its revision, and its config."""
    if "://" in init:
        raise DrafterFormatError("it takes a folder or a hub id, and no URL; copy the drafter to a folder first")
    folder = Path(init).absolute()
    try:
        if folder.is_dir() or init.startswith(("/", ".")):
            if not (folder / "config.json").is_file():
                raise DrafterFormatError("it is no folder with a config.json")
            return str(folder), folder_revision(folder), folder / "config.json"
        model, _, revision = init.partition("@")
        file = Path(hf_hub_download(model, "config.json", revision=revision or None))
    except (OSError, HFValidationError) as error:
        raise DrafterFormatError(f"it can't be read as a folder, or from the hub: {first_line(error)}") from None
    return model, file.parent.name, file


def _json_object(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it has more than {MAX_JSON_BYTES:,} bytes")
        if not isinstance(fields := json.loads(file.read_bytes()), dict):
            raise ValueError("it is no object")
    except (OSError, ValueError, RecursionError) as error:
        raise DrafterFormatError(f"{file.name} can't be read as JSON: {first_line(error)}") from None
    return fields


def _shard_names(index: Path) -> set[str]:
    files = _json_object(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(n, str) and Path(n).name == n for n in files.values()):
        raise DrafterFormatError(f"{INDEX_FILE} does not map tensors to files beside it")
    return set(files.values())


def _layers(saved: dict[str, Any], target: Target) -> list[int]:
    ids, are_sglangs = layer_ids(saved)
    if ids is None:  # The engines' default is ours.
        return list(defaults.layers(ExtractionSettings(), target.shape))
    layers = layers_of_sglang_ids(target.architecture, ids) if are_sglangs else ids
    if (for_vllm := saved.get(LAYER_IDS)) and for_vllm != layers:
        raise DrafterFormatError(
            f"SGLang would read layers {layers} by its eagle_config, and vLLM {for_vllm!s:.80} by its {LAYER_IDS}; "
            "take the wrong one out of config.json"
        )
    if layers[0] < 0 or layers[-1] >= target.shape.num_layers:
        raise DrafterFormatError(f"it reads layers {layers}, and the target has 0 to {target.shape.num_layers - 1}")
    return layers


def _doubt(saved: dict[str, Any], config: Eagle3Config) -> str | None:
    is_known = config.mla or is_speculators(saved) or {"draftmill", "_torchspec_version"} & saved.keys()
    if is_known or "norm_output" not in saved:
        return None
    return (
        "The saved drafter's norm_output is read as SGLang and vLLM read it: the normed state feeds the next step. "
        "SpecForge 0.2.0 means the norm before the head, so if it trained this drafter, take the key out of config.json"
    )
