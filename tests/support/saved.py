"""Random drafters for the tiny targets, saved to a folder."""

import json

import safetensors.torch
import torch

from draftmill.drafters.eagle3 import formats as sglang_format
from draftmill.drafters.eagle3 import formats as vllm_format
from draftmill.engines.sglang.command import sglang_layer_ids
from tests.support.eagle3 import random_drafter

VOCABULARY = torch.arange(10, 310, 3)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def drafter_of(**changes):
    return random_drafter(**{"hidden_size": 64, "vocab_size": 320, "draft_vocab_size": 100} | changes)[0]


def save_drafter(folder, model, target, engine="sglang", config=None, tensors=None):
    """`config` and `tensors` are changes. None takes a tensor out."""
    if engine == "vllm":
        fields, encode = vllm_format.vllm_config(model.config, target, model.config.layers, 3), vllm_format.vllm_weights
    else:
        ids = sglang_layer_ids(target.architecture, model.config.layers, "EAGLE3", target.family)
        fields, encode = sglang_format.sglang_config(model.config, ids, "float32"), sglang_format.sglang_weights
    weights = safetensors.torch.load(encode(model.state_dict(), "float32")) | (tensors or {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields | (config or {})))
    safetensors.torch.save_file({n: w for n, w in weights.items() if w is not None}, folder / "model.safetensors")
    return folder
