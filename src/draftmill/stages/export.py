"""A folder that SGLang or vLLM serves."""

import json
import shlex

import safetensors.torch

from draftmill.drafters.eagle3 import sglang_format, vllm_format
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, decode_config
from draftmill.drafters.eagle3.saved_weights import EMBEDDING, decode_weights
from draftmill.engines.sglang.command import serve_command
from draftmill.engines.sglang.layers import sglang_layer_ids
from draftmill.errors import DrafterFormatError
from draftmill.recipe import ExportSettings
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.tensors import decode_tensors
from draftmill.target import Target
from draftmill.target.weights import read_embedding
from draftmill.training.loop import WEIGHTS

STAGE_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
CARD_DRAFT_LENGTH = 3
ENGINE_NAMES = {"sglang": "SGLang", "vllm": "vLLM"}
_IGNORED = {"sglang": sglang_format.ignored_options, "vllm": vllm_format.ignored_options}


def check_exportable(config: Eagle3Config, target: Target, settings: ExportSettings) -> None:
    engine = settings.engine or "sglang"
    if ignored := _IGNORED[engine](config):
        able = [name for name, ignored_by in _IGNORED.items() if not ignored_by(config)]
        remedy = f"set it to {able[0]}" if able else "so would the other engine"
        raise DrafterFormatError(
            f"export.engine: {ENGINE_NAMES[engine]} would ignore the drafter's {' and '.join(ignored)}; {remedy}"
        )
    _layer_ids(engine, target, config)


def export_spec(target: Target, trained: Artifact, settings: ExportSettings | None = None) -> Spec:
    engine = (settings and settings.engine) or "sglang"
    layer_ids = _layer_ids(engine, target, Eagle3Config(**trained.manifest.spec.settings["drafter"]))
    named = {"model": target.model} if engine == "vllm" else {}  # speculators opens the target by that name.
    return Spec(
        stage="export",
        stage_version=STAGE_VERSION,
        settings={"format": engine, "layer_ids": layer_ids, "dtype": target.dtype, **named},
        upstream=(trained.link(),),
    )


def export(store: Store, target: Target, trained: Artifact, settings: ExportSettings | None = None) -> Artifact:
    spec, config = export_spec(target, trained, settings), Eagle3Config(**trained.manifest.spec.settings["drafter"])
    check_exportable(config, target, settings or ExportSettings())

    def build(writer: ArtifactWriter) -> Artifact:
        weights = decode_tensors(trained.read(trained.shard(WEIGHTS)))["model"]
        if spec.settings["format"] == "vllm":
            fields = vllm_format.encode_config(config, target, CARD_DRAFT_LENGTH)
            if not config.mla:  # Without it, speculators can run on memory that it never filled. vLLM drops the copy.
                weights[EMBEDDING] = read_embedding(target)
            tensors = vllm_format.encode_weights(weights, target.dtype)
        else:
            fields = sglang_format.encode_config(config, spec.settings["layer_ids"], target.dtype)
            tensors = sglang_format.encode_weights(weights, target.dtype)
        files = {
            CONFIG_FILE: json.dumps(fields, indent=2).encode(),
            WEIGHTS_FILE: tensors,
            CARD_FILE: _model_card(target, config, spec, trained).encode(),
        }
        shards = [writer.commit(name, spec.upstream_content, data, suffix=None, rows=0) for name, data in files.items()]
        return writer.finish(shards, rows=1)

    return store.obtain(spec, build)


def engine_of(exported: Artifact) -> str:
    return str(exported.manifest.spec.settings["format"])


def load_export(exported: Artifact) -> Eagle3Model:
    saved = json.loads(exported.read(exported.shard(CONFIG_FILE)))
    config = decode_config(saved, saved.get(LAYER_IDS) or saved["draftmill"]["layers"])
    tensors = safetensors.torch.load(exported.read(exported.shard(WEIGHTS_FILE)))
    return decode_weights(config, tensors, tensors.get(EMBEDDING))


def vllm_command(target: Target, drafter_path: str, draft_length: int, tp: int = 1) -> str:
    speculation = {"method": "eagle3", "model": drafter_path, "num_speculative_tokens": draft_length}
    words = ["vllm", "serve", target.model, "--speculative-config", json.dumps(speculation)]
    words += ["--revision", target.hub_revision] if target.hub_revision else []
    words += ["--trust-remote-code"] if target.trust_remote_code else []
    return shlex.join([*words, "--tensor-parallel-size", str(tp)] if tp > 1 else words)


def _layer_ids(engine: str, target: Target, config: Eagle3Config) -> list[int]:
    return sglang_layer_ids(target.architecture, config.layers) if engine == "sglang" else list(config.layers)


def _model_card(target: Target, config: Eagle3Config, spec: Spec, trained: Artifact) -> str:
    base_model = "" if target.is_local else f"base_model: {target.model}\n"
    engine, layer_ids = spec.settings["format"], spec.settings["layer_ids"]
    if engine == "vllm":
        command = vllm_command(target, ".", CARD_DRAFT_LENGTH)
    else:
        command = serve_command(target, ".", CARD_DRAFT_LENGTH, drafter_uses_mla=bool(config.mla))
    epochs = trained.manifest.stats.get("validation", {}).get("best_epoch", trained.manifest.spec.settings["epochs"])
    start = trained.manifest.spec.settings.get("init")
    started_from = f"| Started from the drafter of revision | `{start}` |\n" if start else ""
    # In an indented block, no character of a folder's name can act as Markdown.
    command = "    " + command.replace("\n", "\n    ")
    return f"""---
{base_model}tags: [eagle3, speculative-decoding, {engine}, draftmill]
---

# EAGLE-3 drafter

A speculative-decoding drafter, built with draftmill. Serve it with {ENGINE_NAMES[engine]}, from this folder,
adding the flags that the target needs anyway, such as its tensor parallelism:

{command}

| | |
|---|---|
| Target revision | `{target.revision}` |
| Target layers, as transformers' `hidden_states` | {list(config.layers)} |
| The same, as {ENGINE_NAMES[engine]} numbers them for this target | {layer_ids} |
| Draft vocabulary | {config.draft_vocab_size:,} of {config.vocab_size:,} tokens |
| Training samples | {trained.manifest.rows:,} |
| Epochs | {epochs} |
{started_from}
The drafter shares the target's embedding, and fits no other model or revision.
"""
