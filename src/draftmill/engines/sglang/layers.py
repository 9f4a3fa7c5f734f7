"""The one place where our layer numbers become SGLang's. `target/families.py` says how each class counts."""

from collections.abc import Sequence

from draftmill.errors import RecipeError
from draftmill.target import Target
from draftmill.target.families import FAMILIES, UNKNOWN, Family, Numbering, family_of

LLAMA_CLASSES, DEEPSEEK_CLASSES = (
    tuple(name for family in FAMILIES if family.numbering.get("EAGLE3") == numbering for name in family.classes)
    for numbering in ("outputs", "deepseek")
)


def sglang_layer_ids(
    architecture: str, layers: Sequence[int], algorithm: str = "EAGLE3", family: Family | None = None
) -> list[int]:
    """`family` is the target's own, which may hold a numbering that the recipe states."""
    numbering = _numbering(architecture, algorithm, family)
    lowest = {"outputs": 1, "inputs": 0, "deepseek": 2}[numbering]
    if layers[0] < lowest:
        raise RecipeError(f"extraction.layers: SGLang serves {architecture} from layer {lowest} up, not {layers[0]}")
    return [layer - (numbering == "outputs") for layer in layers]


def layers_of_sglang_ids(
    architecture: str, ids: Sequence[int], algorithm: str = "EAGLE3", family: Family | None = None
) -> list[int]:
    numbering = _numbering(architecture, algorithm, family)
    are_outputs = numbering == "outputs" or (numbering == "deepseek" and ids[0] == 1)
    return [each + are_outputs for each in ids]


def capture_ids(target: Target, layers: Sequence[int]) -> list[int]:
    """States are captured through the EAGLE-3 hook, whichever drafter will read them."""
    return sglang_layer_ids(target.architecture, layers, "EAGLE3", target.family)


def _numbering(architecture: str, algorithm: str, family: Family | None) -> Numbering:
    family = family or family_of(architecture)
    if numbering := family.numbering.get(algorithm):
        return numbering
    if family is UNKNOWN:
        raise RecipeError(
            f"target.model: SGLang's layer numbers are not known for {architecture}. Set target.layer_numbering to "
            "outputs if its id i is the output of layer i, as for most classes, or to inputs"
        )
    raise RecipeError(
        f"target.model: SGLang has no {algorithm} hook for {architecture}. Use engine.kind: transformers with "
        "export.engine: vllm, or set target.layer_numbering if your release of SGLang has one"
    )
