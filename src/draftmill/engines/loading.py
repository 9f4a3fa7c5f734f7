"""Loading the target with transformers."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from draftmill.errors import EngineError, RecipeError, first_line
from draftmill.target import Target
from draftmill.target.weight_files import download_weights

_QUANTIZATION_NEEDS = {
    "fp8": ("accelerate",),
    "mxfp4": ("accelerate",),
    "compressed-tensors": ("accelerate", "compressed_tensors"),
}


def check_loadable(target: Target) -> None:
    if not all(find_spec(module) for module in _QUANTIZATION_NEEDS.get(target.quantization or "", ())):
        raise RecipeError(
            f"target.model: {target.model} is quantized with {target.quantization}, and transformers needs more "
            "packages to load that; install draftmill with its `quantized` extra, as in pip install '.[quantized]'"
        )


def load_model(target: Target, dtype: torch.dtype, **options: Any) -> Any:
    # Kimi-K2.5's language model, like several others, comes inside a model that also sees.
    sees = target.architecture.endswith("ForConditionalGeneration")
    download_weights(target)  # transformers would report a fault that may pass like any other.
    try:
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            target.model, dtype=dtype, use_safetensors=True, output_loading_info=True, **target.load_options, **options
        )
    except Exception as error:  # transformers and safetensors raise many kinds, and each means the same here.
        raise EngineError(f"can't load {target.model}: {first_line(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill these with random numbers, and only warn.
        raise EngineError(f"{target.model} lacks {len(missing)} weights, such as {missing[0]}")
    if target.state_module:
        _report_module_outputs(model, target.state_module)
    return model


def _report_module_outputs(model: Any, name: str) -> None:
    """Makes `hidden_states[i]` the output of that module in layer i - 1. The first and the final state stay."""
    outputs: list[torch.Tensor] = []

    def swap(module: Any, inputs: Any, result: Any) -> None:
        if result.hidden_states:
            result.hidden_states = (result.hidden_states[0], *outputs[:-1], result.hidden_states[-1])
        outputs.clear()

    for layer in model.get_decoder().layers:
        layer.get_submodule(name).register_forward_hook(lambda module, inputs, output: outputs.append(output))
    model.register_forward_pre_hook(lambda module, inputs: outputs.clear())
    model.register_forward_hook(swap)
