"""An EAGLE-3 drafter's shape, and the sizes that suit a target and an amount of data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Self

from draftmill.drafters.hyperparameters import MUCH_DATA, nearest_power_of_two
from draftmill.errors import RecipeError
from draftmill.nn.rope import ROPE_KEYS, servable_rope
from draftmill.recipe import TrainingSettings
from draftmill.store.manifest import StageSettings
from draftmill.target import Shape

MLA_ROPES = ("default", "yarn")
"""Under MLA, both engines take any other kind for YaRN."""

PUBLISHED_VOCABULARY = 32_000
_TOKENS_PER_DIMENSION = 8
"""With more tokens than this, the head would cost more than the rest of a narrow drafter."""


@dataclass(frozen=True)
class Eagle3Config(StageSettings):
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    """Under MLA, this is the width of the values."""
    vocab_size: int
    draft_vocab_size: int
    context_length: int
    norm_eps: float
    rope: dict[str, Any]
    layers: Sequence[int]
    """The target's layers, in our numbering."""
    fc_norm: bool
    norm_output: bool
    mla: dict[str, int] | None = None
    """This has the form of `Shape.mla`. None is Llama's attention."""

    # Only a warm start brings these.
    norm_before_fc: bool = False
    """This puts one norm over the joined aux states."""
    norm_before_residual: bool = False
    """The residual is the normed state."""
    window: int | None = None
    """How many rows a row sees, itself included."""

    @classmethod
    def for_target(
        cls,
        shape: Shape,
        layers: Sequence[int],
        draft_vocab_size: int,
        *,
        fc_norm: bool,
        norm_output: bool,
        mla: bool = False,
    ) -> Self:
        return cls(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            vocab_size=shape.vocab_size,
            draft_vocab_size=draft_vocab_size,
            context_length=shape.context_length,
            norm_eps=shape.norm_eps,
            rope=servable_rope(shape.rope, MLA_ROPES if mla else ROPE_KEYS),
            layers=list(layers),
            fc_norm=fc_norm,
            norm_output=norm_output,
            mla=shape.mla if mla else None,
        )

    def turned_on(self, *options: str) -> list[str]:
        return [option for option in options if getattr(self, option)]


def default_sizes(settings: TrainingSettings, shape: Shape, tokens: int) -> dict[str, int]:
    """A look-up head copies only as much of a token as its values hold, so few values are doubled for little data."""
    has_lookup = settings.initialisation == "lookup" and settings.attention != "mla"
    can_double = shape.hidden_size % (2 * with_dividing_heads(shape).num_heads) == 0
    has_few_values = shape.num_kv_heads * shape.head_dim < shape.hidden_size
    vocabulary = max(4096, nearest_power_of_two(_TOKENS_PER_DIMENSION * shape.hidden_size))
    return {
        "draft_vocab_size": min(vocabulary, PUBLISHED_VOCABULARY, shape.vocab_size),
        "attention_width": 2 if has_lookup and has_few_values and can_double and tokens < MUCH_DATA else 1,
    }


def new_config(settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> Eagle3Config:
    vocabulary, width = settings.draft_vocab_size, settings.attention_width
    assert vocabulary
    assert width
    mla = settings.attention == "mla"
    if vocabulary > shape.vocab_size:
        raise RecipeError(
            f"training.draft_vocab_size: {vocabulary} is more than the target's {shape.vocab_size} tokens"
        )
    if mla and not shape.mla:
        raise RecipeError("training.attention: mla takes its sizes from the target, which has no MLA with q_lora_rank")
    if mla and width > 1:
        raise RecipeError("training.attention_width: an MLA drafter has the target's heads")
    shape = shape if mla else with_dividing_heads(shape)
    if width > 1 and shape.hidden_size % (width * shape.num_heads):
        raise RecipeError(
            f"training.attention_width: {width} gives {width * shape.num_heads} heads, and transformers loads "
            f"only a number that divides the hidden size, {shape.hidden_size}"
        )
    widened = replace(shape, num_heads=width * shape.num_heads, num_kv_heads=width * shape.num_kv_heads)
    return Eagle3Config.for_target(
        widened, layers, vocabulary, fc_norm=settings.fc_norm, norm_output=settings.norm_output, mla=mla
    )


def with_dividing_heads(shape: Shape) -> Shape:
    """Gives the nearest number of heads that divides the hidden size, since transformers loads no other Llama.

    It stays a multiple of the same power of two, so the drafter can be split over as many GPUs as the target.
    """
    common = gcd(shape.num_heads, shape.hidden_size)
    step = common & -common
    heads = next(count for count in range(shape.num_heads, 0, -step) if shape.hidden_size % count == 0)
    return replace(shape, num_heads=heads, num_kv_heads=gcd(heads, shape.num_kv_heads))
