"""A folder that SGLang serves."""

import json

from draftmill.drafters.eagle3 import sglang_format
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.engines.sglang.command import serve_command
from draftmill.engines.sglang.layers import sglang_layer_ids
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.tensors import decode_tensors
from draftmill.target import Target
from draftmill.training.loop import WEIGHTS

STAGE_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
CARD_DRAFT_LENGTH = 3


def export_spec(target: Target, trained: Artifact) -> Spec:
    layer_ids = sglang_layer_ids(target.architecture, trained.manifest.spec.settings["drafter"]["layers"])
    return Spec(
        stage="export",
        stage_version=STAGE_VERSION,
        settings={"format": "sglang", "layer_ids": layer_ids, "dtype": target.dtype},
        upstream=(trained.link(),),
    )


def export(store: Store, target: Target, trained: Artifact) -> Artifact:
    spec = export_spec(target, trained)
    config, layer_ids = Eagle3Config(**trained.manifest.spec.settings["drafter"]), spec.settings["layer_ids"]

    def build(writer: ArtifactWriter) -> Artifact:
        weights = decode_tensors(trained.read(trained.shard(WEIGHTS)))["model"]
        files = {
            CONFIG_FILE: json.dumps(sglang_format.encode_config(config, layer_ids, target.dtype), indent=2).encode(),
            WEIGHTS_FILE: sglang_format.encode_weights(weights, target.dtype),
            CARD_FILE: _model_card(target, config, layer_ids, trained).encode(),
        }
        shards = [writer.commit(name, spec.upstream_content, data, suffix=None, rows=0) for name, data in files.items()]
        return writer.finish(shards, rows=1)

    return store.obtain(spec, build)


def load_export(exported: Artifact) -> Eagle3Model:
    config = json.loads(exported.read(exported.shard(CONFIG_FILE)))
    return sglang_format.decode_model(config, exported.read(exported.shard(WEIGHTS_FILE)))


def _model_card(target: Target, config: Eagle3Config, layer_ids: list[int], trained: Artifact) -> str:
    base_model = "" if target.is_local else f"base_model: {target.model}\n"
    # In an indented block, no character of a folder's name can act as Markdown.
    command = "    " + serve_command(target, ".", CARD_DRAFT_LENGTH).replace("\n", "\n    ")
    return f"""---
{base_model}tags: [eagle3, speculative-decoding, sglang, draftmill]
---

# EAGLE-3 drafter

A speculative-decoding drafter, built with draftmill. Serve it with SGLang, from this folder, adding the flags that
the target needs anyway, such as `--tp-size`:

{command}

| | |
|---|---|
| Target revision | `{target.revision}` |
| Target layers, as transformers' `hidden_states` | {list(config.layers)} |
| The same, as SGLang numbers them for this target | {layer_ids} |
| Draft vocabulary | {config.draft_vocab_size:,} of {config.vocab_size:,} tokens |
| Training samples | {trained.manifest.rows:,} |
| Epochs | {trained.manifest.spec.settings["epochs"]} |

The drafter shares the target's embedding, and fits no other model or revision.
"""
