"""The value of each size-dependent recipe key: the recipe's own, or one that suits the target."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import gcd

from draftmill.errors import RecipeError
from draftmill.recipe import ExtractionSettings, GenerationSettings, TrainingSettings, ValidationSettings
from draftmill.target.description import Shape

LARGE_HIDDEN_SIZE = 2048
WIDTH_MULTIPLES = {"bf16": 1, "zstd": 1, "int8": 32, "int4": 64}
"""For each codec, what the hidden size must be a multiple of."""
SMALL_DATA_REGULARISERS = {"state_loss": 3.0, "state_noise": 0.4, "weight_decay": 1.0}


def _is_large(shape: Shape) -> bool:
    return shape.hidden_size >= LARGE_HIDDEN_SIZE


def max_new_tokens(settings: GenerationSettings, shape: Shape) -> int:
    return settings.max_new_tokens or (4096 if _is_large(shape) else 256)


def layers(settings: ExtractionSettings, shape: Shape) -> tuple[int, ...]:
    count = shape.num_layers
    if settings.layers is None and count < 4:
        raise RecipeError(f"extraction.layers: the target has {count} layers, and EAGLE-3 needs at least 4")
    # Below seven layers, the usual choice names one twice.
    chosen = settings.layers or ((2, count // 2, count - 3) if count >= 7 else (1, count // 2, count - 1))
    check_in_range(chosen, shape)
    return chosen


def check_in_range(chosen: Iterable[int], shape: Shape) -> None:
    count = shape.num_layers
    for layer in chosen:
        if not 0 <= layer < count:
            raise RecipeError(f"extraction.layers: {layer} is out of range; the target has layers 0 to {count - 1}")


def codec(settings: ExtractionSettings, shape: Shape) -> str:
    if shape.hidden_size % (multiple := WIDTH_MULTIPLES[settings.codec]):
        needs = f"needs a hidden size in multiples of {multiple}, not {shape.hidden_size}"
        raise RecipeError(f"extraction.codec: {settings.codec} {needs}")
    return settings.codec


def shard_bytes(settings: ExtractionSettings, shape: Shape) -> int:
    return round(1e6 * (settings.shard_mb or (1000 if _is_large(shape) else 32)))


def draft_vocab_size(settings: TrainingSettings, shape: Shape) -> int:
    size = settings.draft_vocab_size or min(32_000 if _is_large(shape) else 4096, shape.vocab_size)
    if size > shape.vocab_size:
        raise RecipeError(f"training.draft_vocab_size: {size} is more than the target's {shape.vocab_size} tokens")
    return size


def learning_rate(settings: TrainingSettings, shape: Shape) -> float:
    # Under Adam, a step changes a layer's output in proportion to its width.
    return settings.learning_rate or min(0.6 / shape.hidden_size, 3e-3)


def expects_little_data(settings: TrainingSettings, shape: Shape) -> bool:
    """Small targets get little data. With much, the EAGLE-3 paper found that matching states holds a drafter back."""
    return not (_is_large(shape) or settings.init or settings.initialisation == "random")


def regularisers(
    settings: TrainingSettings, shape: Shape, for_small_data: Mapping[str, float] = SMALL_DATA_REGULARISERS
) -> dict[str, float]:
    """By their keys. Only those that are on."""
    usual = dict(for_small_data) if expects_little_data(settings, shape) else {}
    sizes = usual | settings.model_dump(include=set(SMALL_DATA_REGULARISERS), exclude_none=True)
    return {key: size for key, size in sizes.items() if size}


def trains_head(settings: TrainingSettings, shape: Shape) -> bool:
    if settings.train_head is False and settings.initialisation == "random" and not settings.init:
        raise RecipeError("training.train_head: with training.initialisation: random, the head would stay random")
    return not expects_little_data(settings, shape) if settings.train_head is None else settings.train_head


def batch_tokens(settings: TrainingSettings, shape: Shape) -> int:
    return settings.batch_tokens or (8192 if _is_large(shape) else 1024)


def accumulation(settings: TrainingSettings, shape: Shape) -> int:
    """Not from the number of ranks, since a run must resume under another."""
    batches = settings.accumulation or (8 if _is_large(shape) else 1)
    if settings.ranks > batches:
        raise RecipeError(
            f"training.accumulation: {batches} leaves some of {settings.ranks} processes idle; make it a multiple"
        )
    return batches


def held_out(settings: TrainingSettings, shape: Shape) -> float:
    return settings.held_out or (0.02 if _is_large(shape) else 0.08)


def uses_mla(settings: TrainingSettings, shape: Shape) -> bool:
    if settings.attention == "mla" and not shape.mla:
        raise RecipeError("training.attention: mla takes its sizes from the target, which has no MLA with q_lora_rank")
    return settings.attention == "mla"


def with_dividing_heads(shape: Shape) -> Shape:
    """Gives the nearest number of heads that divides the hidden size, since transformers loads no other Llama.

    It stays a multiple of the same power of two, so the drafter can be split over as many GPUs as the target.
    """
    common = gcd(shape.num_heads, shape.hidden_size)
    step = common & -common
    heads = next(count for count in range(shape.num_heads, 0, -step) if shape.hidden_size % count == 0)
    return replace(shape, num_heads=heads, num_kv_heads=gcd(heads, shape.num_kv_heads))


def attention_width(settings: TrainingSettings, shape: Shape) -> int:
    """A look-up head copies only as much of a token as its values hold, and a small target's are few."""
    has_lookup = settings.initialisation == "lookup" and settings.attention != "mla"
    can_double = shape.hidden_size % (2 * shape.num_heads) == 0
    width = settings.attention_width or (2 if has_lookup and can_double and not _is_large(shape) else 1)
    if width > 1 and settings.attention == "mla":
        raise RecipeError("training.attention_width: an MLA drafter has the target's heads")
    if width > 1 and shape.hidden_size % (width * shape.num_heads):
        raise RecipeError(
            f"training.attention_width: {width} gives {width * shape.num_heads} heads, and transformers loads "
            f"only a number that divides the hidden size, {shape.hidden_size}"
        )
    return width


def quarantine_ceilings(settings: ValidationSettings, shape: Shape) -> tuple[float, float]:
    """For damaged samples, and for those together with bad answers. Small models often loop."""
    if settings.max_quarantined is not None:
        return settings.max_quarantined, settings.max_quarantined
    return 0.01, 0.05 if _is_large(shape) else 0.5
