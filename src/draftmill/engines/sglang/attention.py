"""Which drafts each of SGLang's attention back ends can verify.

A back end that drops a tree's mask lets a drafted token see its siblings. The output then changes, with no error.
"""

from collections.abc import Sequence
from dataclasses import replace

from draftmill.engines.serving import Speculation
from draftmill.recipe.flags import value_of
from draftmill.target import Target

_FLAGS = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
_ALWAYS_MASKED = {"triton", "intel_amx", "torch_native"}
_ALWAYS_MASKED_WITHOUT_MLA = {"flashinfer", "aiter"}
"""FlashInfer's back end for MLA drops the mask."""
_MASKED_ABOVE_TOP_1 = {"fa3"}
"""It verifies causally at a top-k or a breadth of 1, although an n-gram draft of breadth 1 can be a tree."""
_SPARSE_CLASSES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
"""Their own back end takes no tree, and any other would attend to other tokens than the model does."""


def verifies_trees(target: Target) -> bool:
    return target.architecture not in _SPARSE_CLASSES


def made_safe(target: Target, speculation: Speculation, args: Sequence[str]) -> tuple[Speculation, list[str]]:
    """Changes the back end, or an n-gram drafter's breadth, so that the server gives the target's own output."""
    if not speculation.is_tree:
        return speculation, list(args)
    always = _ALWAYS_MASKED | (set() if target.shape.mla else _ALWAYS_MASKED_WITHOUT_MLA)
    general, *by_phase = (value_of(args, flag) for flag in _FLAGS)
    chosen = {each or general for each in by_phase}
    # For a tree, SGLang's own choice is sound on every GPU, except under MLA.
    if chosen <= always | _MASKED_ABOVE_TOP_1 | (set() if target.shape.mla else {None}):
        words = list(args)
    else:
        words, chosen = [*_without_back_ends(args), _FLAGS[0], "triton"], {"triton"}
    if speculation.ngram and speculation.ngram["max_breadth"] == 1 and not chosen <= always:
        speculation = replace(speculation, ngram={**speculation.ngram, "max_breadth": 2})
    return speculation, words


def _without_back_ends(args: Sequence[str]) -> list[str]:
    pairs = zip(["", *args], args, strict=False)
    return [word for before, word in pairs if before not in _FLAGS and word.partition("=")[0] not in _FLAGS]
