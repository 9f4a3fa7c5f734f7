"""What the stages know of the target without loading it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftmill.target.families import ALGORITHMS, Family, Numbering, family_of
from draftmill.target.profiles import GENERIC, Profile

MLA_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_eps: float
    rope: dict[str, Any]
    """This has the form of transformers 5's `rope_parameters`."""
    mla: dict[str, int] | None = None
    """`MLA_KEYS` and their values, if the target has DeepSeek's latent attention with a low-rank query."""
    logit_cap: float | None = None
    """Logits pass through `cap * tanh(logits / cap)`."""
    logit_scale: float = 1
    """A factor on the head's output, before any cap."""


@dataclass(frozen=True)
class Target:
    model: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    """Names the weights in fingerprints: a commit on the hub, or a digest of the folder's config and weights."""
    architecture: str
    dtype: str
    shape: Shape
    tied_head: bool
    stop_token_ids: tuple[int, ...]
    trust_remote_code: bool = False
    profile: Profile = GENERIC
    commit: str | None = None
    """The commit to load, if `revision` is an earlier one with the same config and weights."""
    stated_numbering: Numbering | None = None
    """The recipe's word on how SGLang numbers this class's layers."""
    quantization: str | None = None
    """The config's `quant_method`."""
    state_module: str | None = None
    """The family's `sglang_state_module`, if SGLang will serve the drafter: it must learn from what it will be fed."""

    @property
    def family(self) -> Family:
        family = family_of(self.architecture)
        if self.stated_numbering:
            return replace(family, numbering=dict.fromkeys(ALGORITHMS, self.stated_numbering))
        return family

    @property
    def is_local(self) -> bool:
        return Path(self.model).is_absolute()

    @property
    def hub_revision(self) -> str | None:
        return None if self.is_local else self.commit or self.revision

    @property
    def load_options(self) -> dict[str, Any]:
        """Gives the options for `from_pretrained`, so that every load sees the weights that the fingerprints name."""
        return {"revision": self.hub_revision, "trust_remote_code": self.trust_remote_code}
