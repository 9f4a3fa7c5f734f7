"""Why two greedy outputs differ: a near tie at the first differing token, or a fault."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.integrity.meaning import NEAR_TIE
from draftmill.store.codecs import dequantized
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.logits import capped
from draftmill.target.weights import read_head


def find_divergences(
    states: Sequence[SampleStates], other_outputs: Mapping[str, list[int]], target: Target
) -> list[dict[str, Any]]:
    """Gives, where a sample's output is not the other one, the gap between the two tokens' logits as they part.

    Up to that token the two have one context, so the sample's own final state scores both.
    """
    head, found = None, []
    for sample in states:
        pairs = zip(sample.token_ids[sample.prompt_length :].tolist(), other_outputs[sample.sample_id], strict=False)
        if parting := next(((at, own, other) for at, (own, other) in enumerate(pairs) if own != other), None):
            at, own, other = parting
            head = read_head(target) if head is None else head
            logits = head[[own, other]].float() @ dequantized(sample.final[at : at + 1])[0].float()
            logits = capped(logits, target.shape.logit_cap)
            found.append({"sample_id": sample.sample_id, "position": at, "gap": abs(logits[0] - logits[1]).item()})
    return found


def count_unexplained(check: Mapping[str, Any]) -> int | None:
    """Counts the differing outputs that did not part at a near tie. Results of format 1 don't say."""
    differing: int = check["samples"] - check["identical_outputs"]
    if differing and "divergences" not in check:
        return None
    return differing - sum(each["gap"] <= NEAR_TIE for each in check.get("divergences", ()))


def describe_outputs(check: Mapping[str, Any]) -> str:
    """Says how the outputs of a live or served check compare with plain decoding's."""
    text = f"{check['identical_outputs']} of {check['samples']} outputs equal plain decoding"
    if (unexplained := count_unexplained(check)) is None or check["identical_outputs"] == check["samples"]:
        return text
    widest = max(check["divergences"], key=lambda each: each["gap"], default=None)
    if widest and not unexplained:
        return f"{text}, and the others part at near ties, of at most {widest['gap']:.2g} in the logits"
    example = (
        f": sample {widest['sample_id']}, at token {widest['position']}, by {widest['gap']:.2g} in the logits"
        if widest
        else ""
    )
    return f"{text}, and {unexplained} part where there is no near tie, which rounding does not explain{example}"
