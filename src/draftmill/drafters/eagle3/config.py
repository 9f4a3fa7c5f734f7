"""The drafter's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from draftmill.nn.rope import ROPE_KEYS, servable_rope
from draftmill.store.stage_settings import StageSettings
from draftmill.target import Shape

MLA_ROPES = ("default", "yarn")
"""Under MLA, both engines take any other kind for YaRN."""


@dataclass(frozen=True)
class Eagle3Config(StageSettings):
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    """Under MLA, that of the values."""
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
    """As `Shape.mla`. None is Llama's attention."""

    # Only a warm start brings these.
    norm_before_fc: bool = False
    """One norm over the joined aux states."""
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
