"""A tiny model of each family of target, with what sets the family apart turned on."""

import json

import torch
import transformers as tr

from tests.support.models import TEMPLATE, TINY, tiny_tokenizer

BASE = TINY | {"pad_token_id": None}
HEADS = BASE | {"head_dim": 16}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
MLA |= {"num_key_value_heads": 4}
INDEXED = BASE | ROUTED | MLA | {"index_topk": 256, "index_head_dim": 16, "index_n_heads": 2}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
LINEAR = HEADS | LINEAR | {"linear_num_value_heads": 4}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
GEMMA = HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
GEMMA4 = GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 4.0, "hidden_size_per_layer_input": 0}
LLAMA4 = HEADS | {"intermediate_size": 32, "intermediate_size_mlp": 128, "num_local_experts": 2}


def mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_parameters": rope | more}


QWEN35 = LINEAR | mrope(2, 1, 1, partial_rotary_factor=0.5)

CONFIGS = {
    "gpt-oss": lambda: tr.GptOssConfig(
        **HEADS | {"intermediate_size": 64},
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        rope_parameters={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
        | {"truncate": False},
    ),
    # Its six heads don't divide its width, as in the real one.
    "glm4-moe": lambda: tr.Glm4MoeConfig(**HEADS | ROUTED | {"num_attention_heads": 6}, use_qk_norm=True),
    "glm4-moe-lite": lambda: tr.Glm4MoeLiteConfig(**BASE | ROUTED | MLA, rms_norm_eps=1e-6),
    "glm5": lambda: tr.GlmMoeDsaConfig(**INDEXED),
    "deepseek-v3.2": lambda: tr.DeepseekV32Config(**INDEXED),
    "qwen3-next": lambda: tr.Qwen3NextConfig(**LINEAR | SHARED),
    "qwen3.5-text": lambda: tr.Qwen3_5TextConfig(**QWEN35),
    "qwen3.5-moe": lambda: tr.Qwen3_5MoeConfig(
        text_config={k: v for k, v in (QWEN35 | SHARED).items() if k != "intermediate_size"}, vision_config=QWEN_TOWER
    ),
    "qwen3-vl": lambda: tr.Qwen3VLConfig(
        text_config=HEADS | mrope(4, 2, 2), vision_config=QWEN_TOWER | {"deepstack_visual_indexes": [0]}
    ),
    "ministral3": lambda: tr.Ministral3Config(
        **HEADS,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    ),
    "mistral3": lambda: tr.Mistral3Config(
        text_config=HEADS | {"model_type": "mistral"}, vision_config=TOWER | {"head_dim": 8}, tie_word_embeddings=False
    ),
    "gemma3-text": lambda: tr.Gemma3TextConfig(**GEMMA),
    "gemma3": lambda: tr.Gemma3Config(
        text_config=GEMMA, vision_config=TOWER | {"image_size": 32, "patch_size": 16}, mm_tokens_per_image=4
    ),
    "gemma4-text": lambda: tr.Gemma4TextConfig(**GEMMA4),
    "gemma4": lambda: tr.Gemma4Config(
        text_config=GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
        | {"num_kv_shared_layers": 2, "pad_token_id": 319}
    ),
    "llama4-text": lambda: tr.Llama4TextConfig(**LLAMA4, attention_chunk_size=16),
    "llama4": lambda: tr.Llama4Config(
        text_config=LLAMA4 | {"use_qk_norm": False},
        vision_config=TOWER | {"intermediate_size": 64, "image_size": 32, "patch_size": 16}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    ),
    "phi3": lambda: tr.Phi3Config(**BASE, original_max_position_embeddings=512),
    "minimax-m2": lambda: tr.MiniMaxM2Config(
        **HEADS | {"intermediate_size": 64}, num_local_experts=4, num_experts_per_tok=2,
        scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer", rotary_dim=16,
    ),
}  # fmt: skip


def save_family(folder, name):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    sees = config.get_text_config() is not config
    model = (tr.AutoModelForImageTextToText if sees else tr.AutoModelForCausalLM).from_config(config)
    model.generation_config.eos_token_id = [1, *range(300, 308)]
    final_norm = next(w for n, w in model.named_parameters() if n.endswith("model.norm.weight"))
    with torch.no_grad():
        # With either sign, a tied head does not simply repeat the token that it was given.
        final_norm.uniform_(2, 8).mul_(torch.randn_like(final_norm).sign())
        for weight_name, weight in model.named_parameters():
            # Gemma 4 norms each layer's output to the stream's size, and its answers would be too chaotic to draft.
            if name.startswith("gemma4") and ".post_" in weight_name:
                weight.mul_(0.05)
    model.save_pretrained(folder)
    tiny_tokenizer(TEMPLATE).save_pretrained(folder)
    if name == "qwen3-vl":  # SGLang opens its processor even for text.
        kinds = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(kinds))
    return folder
