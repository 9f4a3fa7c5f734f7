"""A PEFT adapter as the target. It is merged into its base once, and every engine then loads the merged model.

So the states come from the very weights that the printed command serves, with any drafter.
"""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import list_repo_files
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from draftmill.errors import EngineError, RecipeError, first_line
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.folders import cache_folder, free_bytes, make_folder, scratch_folder
from draftmill.runtime.hashing import digest, file_checksum
from draftmill.target.files import fetch, hub_failure
from draftmill.target.weight_files import INDEX_FILE, SINGLE_FILE

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
"""These hold a model's configs, its tokenizer and its code."""

_HUB_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
_TOKENIZER_FILE = re.compile(
    r"tokeniz.*|chat_template\..*|.*_tokens(_map)?\.json|vocab\..*|merges\.txt|tiktoken\..*|generation_config\.json"
)
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.weight$")
"""peft saves a resized table under these names too, and loads it from its plain one."""
_NOT_THE_WEIGHTS = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")
_PROBE_TOKENS = 32
_MOST_MERGE_ERROR = 0.1
"""Rounding merged weights to bf16 moves the logits by a few hundredths of their length."""


def as_folder(model: str, commit: str | None, *, with_code: bool) -> Path:
    """Gives the folder of a model or an adapter, and first downloads one that is on the hub."""
    if commit is None:
        return Path(model)
    names = [*_HUB_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS, SINGLE_FILE, INDEX_FILE]
    try:
        if index := fetch(model, commit, INDEX_FILE):
            names += sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if with_code:
            names += [name for name in list_repo_files(model, revision=commit) if name.endswith(".py")]
    except EngineError:
        raise
    except Exception as error:  # Those of the hub's HTTP client share no base class with its own.
        raise hub_failure(f"can't list the files of {model}", error) from error
    files = [fetch(model, commit, name) for name in names if Path(name).name == name]
    return next(file for file in files if file).parent


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    config: dict[str, Any]

    @property
    def tokenizer_files(self) -> list[Path]:
        """Lists those that it brings, since a fine-tune may have tokens or a template of its own."""
        return sorted(file for file in self.folder.iterdir() if _TOKENIZER_FILE.fullmatch(file.name) and file.is_file())


def merged_model(adapter: Adapter, base: Path, base_revision: str, *, trust_remote_code: bool) -> tuple[Path, str]:
    """Gives the merged model's folder, and its revision, which is the same on every machine."""
    weights = adapter.folder / ADAPTER_WEIGHTS
    if not weights.is_file():
        raise RecipeError(
            f"target.model: {adapter.name} has no {ADAPTER_WEIGHTS}, and pickled weights are never loaded"
        )
    settings = {key: value for key, value in adapter.config.items() if key not in _NOT_THE_WEIGHTS}
    revision = digest(base_revision, json.dumps(settings, sort_keys=True), file_checksum(weights))
    others = [*_small_files(base), *adapter.tokenizer_files]
    contents = digest(revision, [[file.name, file_checksum(file)] for file in others])
    label = re.sub(r"[^\w.-]", "_", Path(adapter.name).name)[:64]
    folder = cache_folder("merged") / f"{label}-{contents[:12]}"
    try:
        if not folder.is_dir():
            make_folder(folder.parent)
            with FileLock(f"{folder}.lock"):
                if not folder.is_dir():
                    _merge_into(folder, adapter, base, trust_remote_code=trust_remote_code)
    except OSError as error:
        raise RecipeError(f"target.model: can't write {folder}: {first_line(error)}") from None
    return folder, revision


def _small_files(base: Path) -> list[Path]:
    files = (file for pattern in _SMALL_FILES for file in base.glob(pattern))
    return sorted(file for file in files if file.name != ADAPTER_CONFIG)


def _merge_into(folder: Path, adapter: Adapter, base: Path, *, trust_remote_code: bool) -> None:
    weights = [file for file in base.glob("*.safetensors") if file.name != ADAPTER_WEIGHTS]
    needed = sum(file.stat().st_size for file in weights)
    if needed > free_bytes(folder):
        raise RecipeError(
            f"target.model: merging {adapter.name} needs {in_bytes(needed)} in {folder.parent}; "
            "point XDG_CACHE_HOME at a larger disk"
        )
    logger.info("Merging the adapter %s into its base, once. The merged model will be in %s", adapter.name, folder)
    with scratch_folder(folder.parent) as scratch:
        # transformers would apply an adapter that it finds beside the weights, and it would then count twice.
        alone = scratch / "base"
        make_folder(alone)
        for file in (*weights, *_small_files(base)):
            (alone / file.name).symlink_to(file.resolve())
        merged = scratch / "merged"
        make_folder(merged)
        brings_template = any("chat_template" in file.name or _has_template(file) for file in adapter.tokenizer_files)
        _merged(adapter, alone, trust_remote_code=trust_remote_code).save_pretrained(merged)
        for file in _small_files(base):
            is_of_the_weights = file.name == "config.json" or file.name.endswith(".index.json")
            if not is_of_the_weights and not (brings_template and file.name.startswith("chat_template")):
                shutil.copyfile(file, merged / file.name)
        for file in adapter.tokenizer_files:
            shutil.copyfile(file, merged / file.name)
        merged.rename(folder)


def _has_template(file: Path) -> bool:
    return file.name == "tokenizer_config.json" and b'"chat_template"' in file.read_bytes()


@torch.no_grad()
def _merged(adapter: Adapter, base: Path, *, trust_remote_code: bool) -> Any:
    from peft import PeftConfig, get_peft_model  # It takes seconds to import.

    def refusal(why: str) -> RecipeError:
        return RecipeError(f"target.model: the adapter {adapter.name} can't be merged: {why}")

    try:
        peft_config: Any = PeftConfig.from_pretrained(str(adapter.folder))
        if peft_config.is_prompt_learning:
            raise refusal("it is a learnt prompt, which changes no weights")
        config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
            raise refusal("its base is quantized; name the unquantized model in target.base_model")
        sees = (config.architectures or [""])[0].endswith("ForConditionalGeneration")
        auto_class: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        model, report = auto_class.from_pretrained(
            base, dtype="auto", use_safetensors=True, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        if report["missing_keys"]:
            raise refusal(f"its base lacks {min(report['missing_keys'])}")
        _fit_tables(model, adapter)
        peft_config.inference_mode = True
        peft_config.base_model_name_or_path = None  # Or peft warns that the base is in another folder.
        adapted: Any = get_peft_model(model, peft_config).eval()
        loaded = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
        # peft only warns of these, and the model would then be its base, or half of the fine-tune.
        strays = [name for name in (*loaded.unexpected_keys, *loaded.missing_keys) if not _SPARE_COPY.search(name)]
        if strays:
            raise refusal(f"{len(strays)} of its tensors don't fit the base, such as {strays[0]}")
        # The lowest ids are special tokens, after which bf16 alone can move the logits by a third.
        vocabulary = config.get_text_config().vocab_size
        probe = torch.linspace(vocabulary // 8, vocabulary // 2, _PROBE_TOKENS).long()[None]
        before = adapted(input_ids=probe).logits.float()
        model = adapted.merge_and_unload(safe_merge=True)
        errors = (model(input_ids=probe).logits.float() - before).norm(dim=-1) / before.norm(dim=-1)
        difference = float(errors.median())
    except RecipeError:
        raise
    except Exception as error:  # peft and transformers raise many kinds.
        raise refusal(" ".join(str(error).split())[:300] or type(error).__name__) from None
    if not difference <= _MOST_MERGE_ERROR:
        raise refusal(
            f"the merged model's logits differ from the adapter's by {difference:.0%}; "
            "merge it with the tool that trained it, and name that model in target.model"
        )
    return model


def _fit_tables(model: Any, adapter: Adapter) -> None:
    """Makes room for the fine-tune's own tokens, and unties tables of which the adapter changes one."""
    with safe_open(adapter.folder / ADAPTER_WEIGHTS, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    of_tables = {name: shape for name, shape in shapes.items() if re.search(r"\.(embed_tokens|lm_head)\.", name)}
    whole = [shape[0] for name, shape in of_tables.items() if "lora_" not in name and name.endswith(".weight")]
    if whole and whole[0] != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(whole[0], mean_resizing=False)
    head = model.get_output_embeddings()
    changes_both = adapter.config.get("ensure_weight_tying") or adapter.config.get("trainable_token_indices")
    if of_tables and not changes_both and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.clone())
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        # A tied base has only one table, so the adapter's copy of it is the head's too.
        saved = next((name for name in of_tables if name.endswith("embed_tokens.base_layer.weight")), None)
        if saved and not any(".lm_head." in name for name in of_tables):
            with safe_open(adapter.folder / ADAPTER_WEIGHTS, "pt") as file:
                head.weight.copy_(file.get_tensor(saved))
