"""The families of target: all that draftmill must know of a model class and can't read from its config.

To add one, read its `set_*_layers_to_capture` methods in SGLang, and give it a tiny model in the tests.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Numbering = Literal["outputs", "inputs", "deepseek"]
"""What SGLang's layer id i means: the output of layer i, which is our layer i + 1; or its input, which is our layer i.

DeepSeek's EAGLE-3 hook takes inputs, unless the first id is 1: then it takes all the ids for outputs.
"""

ALGORITHMS = ("EAGLE3", "DFLASH", "DSPARK")
_EVERY_HOOK: Mapping[str, Numbering] = dict.fromkeys(ALGORITHMS, "outputs")
_EAGLE3_HOOK: Mapping[str, Numbering] = {"EAGLE3": "outputs"}
_DEEPSEEK_HOOKS: Mapping[str, Numbering] = {**_EVERY_HOOK, "EAGLE3": "deepseek"}


@dataclass(frozen=True)
class Family:
    title: str
    classes: tuple[str, ...]
    """These are named as in a config's `architectures`."""
    numbering: Mapping[str, Numbering] = field(default_factory=dict)
    """For each speculative algorithm that SGLang has a hook for."""
    profile: str | None = None
    """The tokens that its makers' template writes, if not the generic ones. A fine-tuned model's may write others."""
    norm_offsets: tuple[float, ...] = (0,)
    """The final norm multiplies by its weight plus this. There are two where it is not known."""
    scales_embedding: bool = False
    """Whether the model multiplies embedding rows by the root of its width. A drafter reads the rows as stored."""
    mlp_width_keys: tuple[str, ...] = ("intermediate_size",)
    """The product of these keys is the width that one token passes through, and so the drafter's."""
    sglang_state_module: str | None = None
    """Set where SGLang's hook does not give the residual stream, but the output of this module of the layer before."""
    has_undeclared_mtp: bool = False
    """Whether its weights may hold an MTP head that its config does not mention."""


_ACTIVE_EXPERTS = ("intermediate_size", "num_experts_per_tok")

FAMILIES = (
    Family("Llama", ("LlamaForCausalLM",), _EVERY_HOOK, "llama3"),
    Family("Llama 4", ("Llama4ForCausalLM",), _EVERY_HOOK, "llama4", mlp_width_keys=("intermediate_size_mlp",)),
    Family(
        "Llama 4 with vision",
        ("Llama4ForConditionalGeneration",),
        _EAGLE3_HOOK,
        "llama4",
        mlp_width_keys=("intermediate_size_mlp",),
    ),
    Family("Mistral", ("MistralForCausalLM", "Ministral3ForCausalLM"), _EVERY_HOOK),
    Family("Mistral 3 with vision", ("Mistral3ForConditionalGeneration",)),
    Family("Phi-3", ("Phi3ForCausalLM",), _EVERY_HOOK),
    Family("Qwen2", ("Qwen2ForCausalLM", "Qwen2MoeForCausalLM"), _EAGLE3_HOOK),
    Family("Qwen3", ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"), _EVERY_HOOK, "qwen3"),
    Family("Qwen3-VL", ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"), _EVERY_HOOK, "qwen3"),
    Family("Qwen3-Next", ("Qwen3NextForCausalLM",), _EVERY_HOOK, "qwen3", norm_offsets=(1,), has_undeclared_mtp=True),
    Family(
        "Qwen3.5",
        ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
        _EVERY_HOOK,
        "qwen3",
        norm_offsets=(1,),
        has_undeclared_mtp=True,
    ),
    Family(
        "Qwen3.5 MoE",
        ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
        _EVERY_HOOK,
        "qwen3",
        norm_offsets=(1,),
        mlp_width_keys=("moe_intermediate_size", "num_experts_per_tok"),
        has_undeclared_mtp=True,
    ),
    Family(
        "Gemma 3",
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        _EAGLE3_HOOK,
        norm_offsets=(1,),
        scales_embedding=True,
        sglang_state_module="post_feedforward_layernorm",  # SGLang 1.0.1 captures it before the residual is added.
    ),
    Family(
        "Gemma 4", ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"), _EVERY_HOOK, "gemma4", scales_embedding=True
    ),
    # Its EAGLE-3 hook takes inputs if an id equals the number of layers, and ours never does.
    Family("gpt-oss", ("GptOssForCausalLM",), _EVERY_HOOK, "gpt-oss", mlp_width_keys=_ACTIVE_EXPERTS),
    Family("GLM-4 MoE", ("Glm4MoeForCausalLM",), _EAGLE3_HOOK, "glm"),
    Family("GLM-5", ("GlmMoeDsaForCausalLM", "Glm4MoeLiteForCausalLM"), _DEEPSEEK_HOOKS, "glm"),
    Family("MiniMax-M2", ("MiniMaxM2ForCausalLM",), _EAGLE3_HOOK, "minimax-m2", mlp_width_keys=_ACTIVE_EXPERTS),
    Family(
        "DeepSeek",
        ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"),
        _DEEPSEEK_HOOKS,
    ),
    Family("Kimi-K2.5", ("KimiK25ForConditionalGeneration",), _DEEPSEEK_HOOKS, "kimi-k2.5"),
)
UNKNOWN = Family("unknown", (), norm_offsets=(0, 1))

_BY_CLASS = {name: family for family in FAMILIES for name in family.classes}


def family_of(architecture: str) -> Family:
    return _BY_CLASS.get(architecture, UNKNOWN)
