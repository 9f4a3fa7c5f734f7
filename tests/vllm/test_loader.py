"""The export for vLLM, through the code in vLLM's wheel."""

import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

from draftmill.target.weights import read_embedding
from tests.support import block
from tests.support.eagle3 import AS_SPECULATORS, MLA, our_logits, random_sample
from tests.support.models import TINY_DEEPSEEK, save_tiny_model, target_of
from tests.support.saved import YARN, drafter_of, save_drafter
from tests.vllm.support import PYTHON

pytestmark = pytest.mark.vllm

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
CASES = {
    "yarn": {"rope": YARN},
    "llama3": {"rope": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "norm_output": False},
    "speculators": AS_SPECULATORS,
    "whole-vocabulary": {"draft_vocab_size": 320},
    "mla": {"mla": MLA, "num_kv_heads": 4, "rope": YARN},
    "mla-whole-vocabulary": {"mla": MLA, "num_kv_heads": 4, "draft_vocab_size": 320, "norm_before_residual": True},
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("vllm"), {}
    for name, changes in CASES.items():
        target = target_of(save_tiny_model(folder / name / "target", TINY_DEEPSEEK if "mla" in changes else None))
        model, embedding = drafter_of(layers=[1, 3, 6], **changes), read_embedding(target)
        sample = random_sample(model.config, 1, 40)
        save_drafter(folder / name / "drafter", model, target, "vllm")
        inputs = {"aux": sample.aux[:-1], "embedded": embedding[sample.token_ids[1:-1]]}
        safetensors.torch.save_file(inputs, folder / name / "inputs.safetensors")
        made[name] = model, our_logits(model, embedding, sample, 1)[0], folder / name / "results.safetensors"

    for kind in block.KINDS:  # The folder that SGLang is given.
        target = target_of(save_tiny_model(folder / kind / "target", TINY_DEEPSEEK if kind == "dspark" else None))
        model = block.random_model(kind, target)
        block.save(folder / kind / "drafter", model, target, "sglang")
        made[kind] = model, folder / kind / "results.safetensors"

    env = {"PYTHONDONTWRITEBYTECODE": "", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [PYTHON, "-P", Path(__file__).with_name("loader_oracle.py"), *(folder / n for n in made)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return made


@pytest.mark.parametrize("name", CASES)
def test_vllm_reads_the_layers_the_options_and_every_weight(cases, name):
    model, logits, file = cases[name]
    theirs = safetensors.torch.load_file(file)
    assert (theirs["layers"].tolist(), theirs["norm_output"].item()) == ([1, 3, 6], model.config.norm_output)
    torch.testing.assert_close(theirs["logits"][:, model.t2d], logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", block.KINDS)
def test_vllm_fills_every_trained_weight_of_a_block_drafter_from_sglangs_folder(cases, kind):
    model, file = cases[kind]
    theirs = {name.removeprefix("model."): weight for name, weight in safetensors.torch.load_file(file).items()}
    assert theirs.pop("layers").tolist() == block.LAYERS
    ours = {name: weight.detach() for name, weight in model.named_parameters()}
    for layer in range(model.config.depth):
        for module, whole, parts in (("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))):
            name = f"layers.{layer}.{module}.{{}}_proj.weight"
            ours[name.format(whole)] = torch.cat([ours.pop(name.format(part)) for part in parts])
    torch.testing.assert_close({name: theirs.pop(name) for name in ours}, ours, atol=0, rtol=0)
    assert set(theirs) <= {"embed_tokens.weight", "lm_head.weight", "mask_embedding"}  # These come from the target.
