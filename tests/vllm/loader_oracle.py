"""Loads drafters with vLLM's own config code, model classes and weight loaders, and runs their first step.

It runs in the rig's environment. Only the attention kernel is replaced, since vLLM's need a GPU or its CPU build.
Each argument is a folder with `target`, `drafter` and `inputs.safetensors`, and gets `results.safetensors`.
One that is named after a block drafter has no inputs, and its results are the weights as vLLM holds them.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class NoKernels(CpuPlatform):
    """Each layer takes its plain torch path."""

    _enum = vllm.platforms.PlatformEnum.OOT

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.custom_ops = ["none"]


vllm.platforms._current_platform = NoKernels()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers import mla  # noqa: E402
from vllm.model_executor.model_loader.utils import get_model_architecture  # noqa: E402
from vllm.model_executor.models import llama, qwen3_dflash, registry  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config  # noqa: E402

registry._run_in_subprocess = lambda inspect: inspect()  # A new process would lack the set-up above.


def attend(q, k, v, scale, window=None):
    """[rows, heads, width]"""
    mask = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def plain_attention(_heads, width, scale, per_layer_sliding_window, **_):
    return lambda *qkv: attend(*(x.unflatten(1, (-1, width)) for x in qkv), scale, per_layer_sliding_window)


def plain_mla(num_heads, scale, qk_nope_head_dim, kv_b_proj, **_):
    def forward(q, latent, rotated_key, **_):
        expanded = kv_b_proj(latent)[0].unflatten(1, (num_heads, -1))
        keys = torch.cat([expanded[..., :qk_nope_head_dim], rotated_key.expand(-1, num_heads, -1)], -1)
        return attend(q, keys, expanded[..., qk_nope_head_dim:], scale)

    return forward


llama.Attention, mla.MLAAttention = plain_attention, plain_mla
qwen3_dflash.Attention = lambda *_, **__: torch.nn.Identity()  # A block drafter is only loaded, and never run.


def first_step(model, case):
    inputs = safetensors.torch.load_file(case / "inputs.safetensors")
    state, positions = model.combine_hidden_states(inputs["aux"]), torch.arange(len(inputs["aux"]))
    head_input, next_state = model(None, positions, state, inputs["embedded"])
    return {
        "logits": model.compute_logits(head_input),
        "norm_output": torch.tensor(torch.equal(next_state, head_input)),
    }


@torch.no_grad()
def run(case, meeting):
    method = next((name for name in ("dspark", "dflash") if case.name.startswith(name)), "eagle3")
    speculation = {"method": method, "model": str(case / "drafter"), "num_speculative_tokens": 3}
    options = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    config = EngineArgs(str(case / "target"), speculative_config=speculation, **options).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{meeting}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = get_model_architecture(config.speculative_config.draft_model_config)[0](vllm_config=config)
        for weight in model.parameters():  # So that one that is never loaded shows.
            weight.fill_(torch.nan if weight.is_floating_point() else -1)
        model.load_weights(safetensors.torch.load_file(case / "drafter/model.safetensors").items())

        results = first_step(model, case) if method == "eagle3" else {n: w.clone() for n, w in model.named_parameters()}
        results["layers"] = torch.tensor(get_eagle3_aux_layers_from_config(config.speculative_config))
    safetensors.torch.save_file(results, case / "results.safetensors")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        run(Path(folder), Path(sys.argv[1], "meeting"))
