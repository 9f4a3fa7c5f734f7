"""Resolving a recipe's `target` to one exact model, and reading its sizes from its config. No weights are loaded."""

import json
from math import prod
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from draftmill.errors import RecipeError, first_line
from draftmill.recipe import TargetSettings
from draftmill.target.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, as_folder, merged_model
from draftmill.target.description import MLA_KEYS, Shape, Target
from draftmill.target.families import UNKNOWN, Family, family_of
from draftmill.target.files import fetch, folder_revision, lacks_weights
from draftmill.target.profiles import GENERIC
from draftmill.target.stand_in import stand_in_tokenizer
from draftmill.target.tokenizer import fit_profile


def read_shape(config: Any, family: Family, model: str) -> Shape:
    """`config` is the language model's."""
    if config.is_heterogeneous:
        if family is UNKNOWN:
            sizes = ", ".join(sorted(config.per_layer_attributes))
            raise RecipeError(f"target.model: {model} sets {sizes} layer by layer, and its class is not a known one")
        config = config.per_layer_config[0]  # Gemma 4's few global layers have wider heads than a drafter needs.
    try:
        heads = config.num_attention_heads
        mla: dict[str, Any] = {key: getattr(config, key, None) for key in MLA_KEYS}
        return Shape(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=prod(getattr(config, key) for key in family.mlp_width_keys),
            num_heads=heads,
            num_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            # Under MLA, `head_dim` is only the rotated part of a head.
            head_dim=getattr(config, "v_head_dim", None)
            or getattr(config, "head_dim", None)
            or config.hidden_size // heads,
            vocab_size=config.vocab_size,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            rope=_rope(dict(config.rope_parameters), model),
            mla=mla if all(mla.values()) else None,
            logit_cap=getattr(config, "final_logit_softcapping", None),
            logit_scale=(getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        )
    except (AttributeError, TypeError) as error:
        raise RecipeError(f"target.model: {model} is no Llama-like decoder: {first_line(error)}") from None


def _rope(given: dict[str, Any], model: str) -> dict[str, Any]:
    # Per-layer rope comes as one mapping for each kind of layer. The drafter's one layer attends to everything.
    rope: dict[str, Any] = given.get("full_attention", given)
    if not {"rope_type", "rope_theta"} <= rope.keys():
        names = ", ".join(sorted(given))
        raise RecipeError(f"target.model: {model} has no single rope for a drafter to take; its rope has {names:.200}")
    return rope


def resolve_target(
    settings: TargetSettings, *, may_lack_weights: bool = False
) -> tuple[Target, PreTrainedTokenizerBase]:
    """With `may_lack_weights`, a folder needs only its config. That is enough to plan for."""
    model, commit = _locate(settings.model, settings.revision, "target.model", may_lack_weights=may_lack_weights)
    revision = commit
    if fetch(model, commit, ADAPTER_CONFIG):
        model, revision = _merge_adapter(settings, model, commit)
        commit = None
    elif settings.base_model:
        raise RecipeError(f"target.base_model: {model} is no adapter; remove this key")

    tokenizer_config = _json_file(model, commit, "tokenizer_config.json")
    # For some model types, transformers would load a generic tokenizer in its place, and only the tokens would show it.
    if "auto_map" in tokenizer_config and not settings.trust_remote_code:
        raise RecipeError(f"target.trust_remote_code: {model} has a tokenizer of its own; set this to allow its code")
    is_config_alone = lacks_weights(model) and not tokenizer_config
    options: dict[str, Any] = {"revision": commit, "trust_remote_code": settings.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(model, **options)
        tokenizer = stand_in_tokenizer() if is_config_alone else AutoTokenizer.from_pretrained(model, **options)
    except Exception as error:  # transformers raises many kinds, and each means the same here.
        if "trust_remote_code" in str(error):
            raise RecipeError(f"target.trust_remote_code: {model} runs code of its own; set this to allow it") from None
        raise RecipeError(f"target.model: can't load {model}: {first_line(error)}") from None
    if not is_config_alone:
        tokenizer.chat_template = _chat_template(settings, model, commit, tokenizer.chat_template)

    text = config.get_text_config()
    architecture = (config.architectures or [config.model_type])[0]
    family = family_of(architecture)
    shape = read_shape(text, family, model)
    quantization = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None) or {}
    declared = {token["content"]: int(i) for i, token in tokenizer_config.get("added_tokens_decoder", {}).items()}
    profile = GENERIC
    if not is_config_alone:
        profile = fit_profile(settings, config.model_type, shape.vocab_size, tokenizer, declared, family)
    named_stops = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
    named_stops += [_json_file(model, commit, "generation_config.json").get("eos_token_id")]
    named_stops += [profile.token_ids[token] for token in profile.end_of_turn]
    target = Target(
        model=model,
        architecture=architecture,
        dtype=str(text.dtype or config.dtype or "bfloat16").removeprefix("torch."),
        shape=shape,
        tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (config, text)),
        stop_token_ids=_stop_token_ids(named_stops),
        profile=profile,
        trust_remote_code=settings.trust_remote_code,
        revision=revision or folder_revision(Path(model)),
        stated_numbering=settings.layer_numbering,
        quantization=quantization.get("quant_method"),
    )
    return target, tokenizer


def _chat_template(settings: TargetSettings, model: str, commit: str | None, own: Any) -> Any:
    if settings.chat_template:
        try:
            return Path(settings.chat_template).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise RecipeError(f"target.chat_template: {first_line(error)}") from None
    # A model that also sees may keep its template with its processor.
    if template := own or _json_file(model, commit, "chat_template.json").get("chat_template"):
        return template
    raise RecipeError(
        f"target.model: {model} has no chat template; use the model's chat or instruct version, "
        "or name a Jinja file in target.chat_template"
    )


def _locate(name: str, revision: str | None, key: str, *, may_lack_weights: bool = False) -> tuple[str, str | None]:
    """Gives a folder's absolute path, or a hub id with its commit."""
    folder = Path(name).absolute()
    if not folder.is_dir() and not name.startswith(("/", ".")):
        return name, _hub_commit(name, revision, key)
    if not folder.is_dir():
        raise RecipeError(f"{key}: no such folder: {folder}")
    if not (folder / ADAPTER_CONFIG).is_file():
        if not (folder / "config.json").is_file():
            raise RecipeError(f"{key}: {folder} has no config.json")
        if lacks_weights(str(folder)) and not may_lack_weights:
            raise RecipeError(f"{key}: {folder} has no .safetensors weights, and pickled weights are never loaded")
    if revision:
        raise RecipeError("target.revision: a folder has no revisions; remove this key")
    return str(folder), None


def _hub_commit(model: str, revision: str | None, key: str) -> str:
    try:
        # The cache keeps a file under its commit, and answers when the hub can't be reached.
        try:
            return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
        except EntryNotFoundError:
            return Path(hf_hub_download(model, ADAPTER_CONFIG, revision=revision)).parent.name
    except RevisionNotFoundError:
        raise RecipeError(f"target.revision: {model} has no revision {revision}") from None
    except GatedRepoError:
        raise RecipeError(f"{key}: {model} is gated; accept its terms and set HF_TOKEN") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise RecipeError(f"{key}: {model} is neither a folder nor a model on the hub") from None
    except OSError as error:
        raise RecipeError(f"{key}: can't get {model} from the hub: {first_line(error)}") from None


def _merge_adapter(settings: TargetSettings, model: str, commit: str | None) -> tuple[str, str]:
    """Gives the merged model's folder and its revision."""
    adapter = Adapter(
        model, as_folder(model, commit, with_code=settings.trust_remote_code), _json_file(model, commit, ADAPTER_CONFIG)
    )
    named = adapter.config.get("base_model_name_or_path")
    if settings.base_model:
        base, base_commit = _locate(settings.base_model, None, "target.base_model")
    elif _has_base_weights(adapter.folder):
        base, base_commit = model, commit
    elif isinstance(named, str) and named:
        key = "target.base_model: set this, since the base that the adapter names can't be used"
        base, base_commit = _locate(named, None if Path(named).is_dir() else adapter.config.get("revision"), key)
    else:
        raise RecipeError(f"target.base_model: set this, since the adapter {model} names no base")
    folder = as_folder(base, base_commit, with_code=settings.trust_remote_code)
    if not _has_base_weights(folder) or (base != model and (folder / ADAPTER_CONFIG).is_file()):
        raise RecipeError(f"target.base_model: {base} is not a whole model in .safetensors with no adapter of its own")
    revision = base_commit or folder_revision(folder)
    merged, revision = merged_model(adapter, folder, revision, trust_remote_code=settings.trust_remote_code)
    return str(merged), revision


def _has_base_weights(folder: Path) -> bool:
    has_weights = any(file.name != ADAPTER_WEIGHTS for file in folder.glob("*.safetensors"))
    return has_weights and (folder / "config.json").is_file()


def _json_file(model: str, commit: str | None, name: str) -> dict[str, Any]:
    file = fetch(model, commit, name)
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError) as error:
        raise RecipeError(f"target.model: {file} is not a JSON object: {error}") from None


def _stop_token_ids(named: list[int | list[int] | None]) -> tuple[int, ...]:
    """A model's files often disagree on its end token, so stop on every one that they name."""
    ids = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(token for token in ids if token is not None))
