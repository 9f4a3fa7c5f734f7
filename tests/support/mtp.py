"""A tiny DeepSeek with an MTP head, which transformers can't write."""

import copy

import safetensors.torch
import torch

from tests.support.models import TINY_DEEPSEEK, save_tiny_model


def save_with_mtp_head(folder, *, has_experts=False, keeps_weights=True):
    """The head drafts the token that came last. A random model often repeats itself, so some drafts are accepted.

    SGLang's head always has experts, and the vLLM rig has no kernel for them.
    """
    config = copy.deepcopy(TINY_DEEPSEEK)
    depth, width = config.num_hidden_layers, config.hidden_size
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    config.update(experts | {"moe_intermediate_size": config.intermediate_size})
    config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
    config.update({"num_nextn_predict_layers": 1, "first_k_dense_replace": depth + (not has_experts)})
    save_tiny_model(folder, config)
    if not keeps_weights:
        return folder
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    first = "model.layers.0."
    head = {name.removeprefix(first): weight for name, weight in tensors.items() if name.startswith(first)}
    head |= {name: 0.1 * head[name] for name in ("self_attn.o_proj.weight", "mlp.down_proj.weight")}
    if has_experts:
        dense = {name.removeprefix("mlp."): head.pop(name) for name in list(head) if name.startswith("mlp.")}
        for expert in ("experts.0", "experts.1", "shared_experts"):
            head |= {f"mlp.{expert}.{name}": weight for name, weight in dense.items()}
        head |= {"mlp.gate.weight": torch.randn(2, width), "mlp.gate.e_score_correction_bias": torch.zeros(2)}
    head |= {f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = torch.cat([torch.zeros(width, width), torch.eye(width)], dim=1)
    head["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    head["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{depth}.{name}": weight.clone() for name, weight in head.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
