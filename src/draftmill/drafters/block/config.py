"""The drafter's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftmill.store.stage_settings import StageSettings

DFLASH, DFLASH2, DSPARK = "dflash", "dflash2", "dspark"


@dataclass(frozen=True)
class BlockConfig(StageSettings):
    kind: str
    layers: Sequence[int]
    """The target's layers, in our numbering."""
    depth: int
    """The drafter's own decoder layers."""
    drafts: int
    """The tokens that it is trained to draft in one pass."""
    anchor_drafts: bool
    """Whether the anchor's row gives the first draft. If not, a block has one row more than it has drafts."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    context_length: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: dict[str, Any]
    norm_eps: float

    rank: int = 0
    """Of DSpark's Markov head, or of DFlash2's selector."""
    confidence_inputs: int = 0
    """DSpark's confidence head reads the state, and after it perhaps the Markov embedding. With 0 there is none."""
    candidates: int = 0
    """How many of the likeliest tokens DFlash2's selector chooses among."""
    conv_taps: int = 0
    conv_group: int = 0
    """The channels that share one dynamic coefficient in DFlash2's convolutions."""
    scaled_embedding: bool = False
    """Whether it reads the embedding's rows times the root of their width, as Gemma itself does."""

    # Only a saved drafter brings these.
    mask_token_id: int | None = None
    """A new drafter's is chosen from the data, and kept with its weights."""
    draft_vocab_size: int | None = None
    window: int | None = None
    """How many positions a row of a sliding layer sees, its own included."""
    sliding_layers: Sequence[int] | None = None
    causal: bool | None = None
    """Whether a row is blind to the later rows of its block. By default only those of sliding layers are."""

    def block_rows(self, drafts: int) -> int:
        return drafts + (not self.anchor_drafts)

    def visibility(self, layer: int) -> tuple[int | None, bool]:
        """Gives that decoder layer's window, and whether it is causal."""
        slides = layer in (self.sliding_layers or ())
        return self.window if slides else None, slides if self.causal is None else self.causal
