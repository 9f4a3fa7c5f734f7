"""The value of each size-dependent recipe key: the recipe's own, or one that suits the target."""

from collections.abc import Iterable

from draftmill.errors import RecipeError
from draftmill.recipe import ExtractionSettings, GenerationSettings, TrainingSettings, ValidationSettings
from draftmill.target.description import Shape

LARGE_HIDDEN_SIZE = 2048
WIDTH_MULTIPLES = {"bf16": 1, "zstd": 1, "int8": 32, "int4": 64}
"""With each codec, the hidden size must be a multiple of this."""


def _is_large(shape: Shape) -> bool:
    return shape.hidden_size >= LARGE_HIDDEN_SIZE


def max_new_tokens(settings: GenerationSettings, shape: Shape) -> int:
    return settings.max_new_tokens or (4096 if _is_large(shape) else 256)


def usual_layers(shape: Shape) -> tuple[int, int, int]:
    """Gives a low, a middle and a high layer, as EAGLE-3 reads them."""
    count = shape.num_layers
    if count < 4:
        raise RecipeError(f"the target has {count} layers, and EAGLE-3 needs at least 4")
    # Below seven layers, the usual choice names one twice.
    return (2, count // 2, count - 3) if count >= 7 else (1, count // 2, count - 1)


def layers(settings: ExtractionSettings, shape: Shape) -> tuple[int, ...]:
    return settings.layers or usual_layers(shape)


def check_in_range(chosen: Iterable[int], shape: Shape, key: str) -> None:
    count = shape.num_layers
    for layer in chosen:
        if not 0 <= layer < count:
            raise RecipeError(f"{key}: {layer} is out of range; the target has layers 0 to {count - 1}")


def codec(settings: ExtractionSettings, shape: Shape) -> str:
    """A small target's states take little room, and online none are kept, so there rounding them would gain nothing."""
    if settings.codec is None:
        suits_int8 = _is_large(shape) and shape.hidden_size % WIDTH_MULTIPLES["int8"] == 0 and not settings.is_online
        return "int8" if suits_int8 else "bf16"
    multiple = WIDTH_MULTIPLES[settings.codec]
    if shape.hidden_size % multiple:
        needs = f"needs a hidden size in multiples of {multiple}, not {shape.hidden_size}"
        raise RecipeError(f"extraction.codec: {settings.codec} {needs}")
    return settings.codec


def shard_bytes(settings: ExtractionSettings, shape: Shape) -> int:
    return round(1e6 * (settings.shard_mb or (1000 if _is_large(shape) else 32)))


def held_out(settings: TrainingSettings, shape: Shape) -> float:
    return settings.held_out or (0.02 if _is_large(shape) else 0.08)


def quarantine_ceilings(settings: ValidationSettings, shape: Shape) -> tuple[float, float]:
    """Gives the ceilings for damaged samples, and for those together with bad answers. Small models often loop."""
    if settings.max_quarantined is not None:
        return settings.max_quarantined, settings.max_quarantined
    return 0.01, 0.05 if _is_large(shape) else 0.5
