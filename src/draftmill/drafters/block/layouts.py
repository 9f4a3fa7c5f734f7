"""The layouts in which block drafters are published, and how each is brought to one spelling.

The costly difference is whether the anchor's row drafts. A drafter that is read the wrong way loads, and has τ 1.

`sample_from_anchor` or `shift_label` decides that. Without either, it drafts in a DSpark's class, and not in a
DFlash's. A DFlash's class with a Markov head could be either, and is refused. In speculators' layout it drafts only if
`speculative_tokens` equals `block_size`, since an older DSpark has one less.

Other spellings are read as follows.
- A DSpark with `markov_rank: 0` is a DFlash whose anchor's row drafts. A DFlash with a `markov_rank` or
  `projector_type: dspark` is a DSpark.
- Keys may stand in `dflash_config` or `dspark_config`, or have a `dspark_` prefix.
- Tensors may have a `model.` prefix, lack `markov_head.`, or say `context_proj` or `encoder.fc` for `fc`.
- Without `head_dim`, it is the hidden size over the heads. Without layer ids, `num_target_layers` gives DFlash's evenly
  spaced ones.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftmill.drafters.block.config import DFLASH, DFLASH2, DSPARK
from draftmill.drafters.saved import checked, section
from draftmill.errors import DrafterFormatError

ARCHITECTURES = {DFLASH: "DFlashDraftModel", DFLASH2: "DFlash2DraftModel", DSPARK: "Qwen3DSparkModel"}
"""Both engines load these classes."""
ANCHOR_KEY = "sample_from_anchor"


@dataclass(frozen=True)
class Layout:
    key: str
    """The key of the config that names it."""
    pattern: str
    """What that name matches, in any case."""
    kind: str
    """This is its kind, unless its heads say otherwise."""
    anchor_drafts: bool = False
    """Whether the anchor's row drafts, if the config does not say."""
    counts_drafts: bool = False
    """Whether `block_size` leaves out an anchor's row that does not draft."""


# A maker's name may come before the kind's. What comes after it, such as Beam or Domino, is other mathematics.
_ENDING = "(qwen3)?(draft)?(model|forcausallm)?"
LAYOUTS = (
    Layout("speculators_model_type", "dspark", DSPARK),
    Layout("speculators_model_type", "dflash", DFLASH),
    Layout("speculators_model_type", "dflash2", DFLASH2),
    Layout("architectures", rf"\w*dspark{_ENDING}", DSPARK, anchor_drafts=True, counts_drafts=True),
    Layout("architectures", rf"\w*dflash2{_ENDING}", DFLASH2),
    Layout("architectures", rf"\w*dflash{_ENDING}", DFLASH),
)

_SECTIONS = ("transformer_layer_config", "dflash_config", "dspark_config")
_SPELLINGS = {
    ANCHOR_KEY: ("shift_label",),
    "mask_token_id": ("dspark_noise_token_id", "noise_token_id"),
    "target_layer_ids": ("dspark_target_layer_ids",),
    "block_size": ("dspark_block_size",),
    "markov_rank": ("dspark_markov_rank",),
    "markov_head_type": ("dspark_markov_head_type",),
    "enable_confidence_head": ("use_confidence_head",),
}
"""Each key that is read, with its other names."""
_NO_ANCHOR_KEY = "dspark_bonus_anchor"
_QWEN3_TYPES = re.compile(r"(qwen3_?)?(dflash2?|dspark)(_qwen3)?(_draft)?")
"""These values of `model_type` name the kind, whose layers are Qwen3's."""
_TENSOR_NAMES = {
    r"^(draft_model\.)?(model\.)?(logit_head\.)?": "",
    r"^midlayer\.": "layers.0.",
    r"^(context_proj|encoder\.fc)\.": "fc.",
    r"^(context_norm|encoder\.output_norm_enc)\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
    r"^markov_w": "markov_head.markov_w",
    r"^confidence_head\.(?=weight|bias)": "confidence_head.proj.",
}


def layout_of(saved: Mapping[str, Any]) -> Layout | None:
    key = "architectures" if saved.get("speculators_model_type") is None else "speculators_model_type"
    name = _name_under(key, saved)
    return next((each for each in LAYOUTS if each.key == key and re.fullmatch(each.pattern, name, re.I)), None)


def _name_under(key: str, saved: Mapping[str, Any]) -> str:
    value = saved.get(key)
    return str(value[0] if isinstance(value, list) and value else value)


def flattened(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the keys of all sections under their usual names. Two values for one of those are refused."""
    places = (saved, *(section(saved, key) for key in _SECTIONS))
    given = [(key, value) for place in places for key, value in place.items() if value is not None]
    flat = dict(given)
    for usual, others in _SPELLINGS.items():
        stated = [(key, value) for key, value in given if key == usual or key in others]
        if usual == ANCHOR_KEY:
            stated += [(f"not {key}", not value) for key, value in given if key == _NO_ANCHOR_KEY]
        if any(value != stated[0][1] for _, value in stated[1:]):
            values = " and ".join(dict.fromkeys(f"{key}: {value!s:.80}" for key, value in stated))
            raise DrafterFormatError(f"it has {values}; take the wrong one out of config.json")
        if stated:
            flat[usual] = stated[0][1]
    # speculators' layer is Qwen3's, whatever type its config names.
    if "speculators_model_type" in flat or _QWEN3_TYPES.fullmatch(str(flat.get("model_type")).lower()):
        flat["model_type"] = "qwen3"
    return flat


def kind_of(saved: Mapping[str, Any]) -> str | None:
    """The heads decide, since a class is often named after the kind that it grew out of."""
    layout = layout_of(saved)
    if layout is None:
        return None
    flat = flattened(saved)
    if flat.get("markov_rank") == 0 and layout.kind == DSPARK:
        return DFLASH
    if layout.kind == DFLASH and flat.get("markov_rank", flat.get("projector_type") == DSPARK):
        return DSPARK
    return DFLASH2 if layout.kind == DFLASH and "selector_rank" in flat else layout.kind


def read_block(saved: Mapping[str, Any], block_size: int) -> tuple[bool, int]:
    """Gives whether the anchor's row drafts, and how many tokens a pass drafts."""
    layout = layout_of(saved)
    assert layout
    anchor_drafts = checked(ANCHOR_KEY, bool | None, flattened(saved).get(ANCHOR_KEY))
    if anchor_drafts is None and layout.key == "speculators_model_type":
        # Before it had the key, speculators left the anchor's row out, and wrote one token less than the block.
        anchor_drafts = _proposed_tokens(saved) == block_size
    elif anchor_drafts is None and layout.kind == DFLASH and kind_of(saved) == DSPARK:
        raise DrafterFormatError(
            f"it is a DSpark under DFlash's name, and those come in two layouts; set {ANCHOR_KEY} in config.json "
            "to true if the anchor's row was trained to draft, or else to false"
        )
    elif anchor_drafts is None:
        anchor_drafts = layout.anchor_drafts
    # SGLang's DSpark counts drafts, but a config with another spelling was not written for it.
    counts_drafts = anchor_drafts or (layout.counts_drafts and "shift_label" not in flattened(saved))
    return anchor_drafts, block_size if counts_drafts else block_size - 1


def _proposed_tokens(saved: Mapping[str, Any]) -> Any:
    methods = section(saved, "speculators_config").get("proposal_methods") or []
    first: dict[str, Any] = next(iter(checked("proposal_methods", list[dict[str, Any]], methods)), {})
    return first.get("speculative_tokens")


def is_read_by(saved: Mapping[str, Any], backend: str) -> bool:
    """Tells whether the engine takes the same meaning from this config as draftmill does."""
    flat = flattened(saved)
    if flat.keys() & {name for others in _SPELLINGS.values() for name in others} or "head_dim" not in flat:
        return False
    if "speculators_model_type" in flat:
        return backend == "vllm" and ANCHOR_KEY in saved and saved["speculators_model_type"] == kind_of(saved)
    has_usual_name = _name_under("architectures", saved) == ARCHITECTURES[str(kind_of(saved))]
    return has_usual_name and saved.get("model_type") == "qwen3" and "target_layer_ids" in flat


def tensor_name(saved_name: str) -> str:
    name = saved_name
    for pattern, ours in _TENSOR_NAMES.items():
        name = re.sub(pattern, ours, name)
    return name
