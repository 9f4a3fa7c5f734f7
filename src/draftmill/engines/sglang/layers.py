"""The one place where our layer numbers become SGLang's.

Each model class numbers them in its own `set_eagle3_layers_to_capture`. Read that method before adding a class.
"""

from collections.abc import Sequence

from draftmill.errors import RecipeError

# Id i is the output of layer i, which is our layer i + 1.
LLAMA_CLASSES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
# Id i is our layer i, unless the first id is 1: then all are taken as outputs.
DEEPSEEK_CLASSES = (
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "KimiK25ForConditionalGeneration",
)


def sglang_layer_ids(architecture: str, layers: Sequence[int]) -> list[int]:
    _check_known(architecture)
    lowest, offset = (1, 1) if architecture in LLAMA_CLASSES else (2, 0)
    if layers[0] < lowest:
        raise RecipeError(f"extraction.layers: SGLang serves {architecture} from layer {lowest} up, not {layers[0]}")
    return [layer - offset for layer in layers]


def layers_of_sglang_ids(architecture: str, ids: Sequence[int]) -> list[int]:
    _check_known(architecture)
    return [each + (architecture in LLAMA_CLASSES or ids[0] == 1) for each in ids]


def _check_known(architecture: str) -> None:
    if architecture not in LLAMA_CLASSES + DEEPSEEK_CLASSES:
        raise RecipeError(
            f"target.model: SGLang's layer numbers are not known for {architecture}, so its drafter could be served "
            f"the wrong states; they are known for {', '.join(LLAMA_CLASSES + DEEPSEEK_CLASSES)}"
        )
