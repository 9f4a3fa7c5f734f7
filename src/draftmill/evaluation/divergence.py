"""Why two greedy outputs differ: a near tie at the first differing token, or a fault."""

from collections.abc import Mapping, Sequence

from draftmill.engines import Completion
from draftmill.evaluation.results import Divergence, OutputCheck
from draftmill.integrity.meaning import NEAR_TIE
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized
from draftmill.target import Target
from draftmill.target.weights import capped, read_head

MAX_UNEXPLAINED_SHARE = 0.1
"""This share of outputs may differ, since a token that goes to another expert can move logits past a near tie."""


def find_divergences(
    states: Sequence[SampleStates], other_outputs: Mapping[str, list[int]], target: Target
) -> list[Divergence]:
    """Gives, where a sample's output is not the other one, the gap between the two tokens' logits as they part.

    Up to that token the two have one context, so the sample's own final state scores both.
    """
    head = None
    found: list[Divergence] = []
    for sample in states:
        if parting := _first_difference(
            sample.token_ids[sample.prompt_length :].tolist(), other_outputs[sample.sample_id]
        ):
            at, own, other = parting
            head = read_head(target) if head is None else head
            logits = head[[own, other]].float() @ dequantized(sample.final[at : at + 1])[0].float()
            logits = capped(logits, target.shape.logit_cap)
            found.append({"sample_id": sample.sample_id, "position": at, "gap": abs(logits[0] - logits[1]).item()})
    return found


def compare_with_plain(served: Mapping[str, Completion], plain: Mapping[str, Completion]) -> OutputCheck:
    """Compares two servers' greedy outputs. The gaps come from the likeliest tokens that the plain one reported.

    For a token that is not among those, the gap is at least the one that is given.
    """
    divergences: list[Divergence] = []
    for sample_id, answer in served.items():
        if parting := _first_difference(plain[sample_id].output_ids, answer.output_ids):
            at, _, other = parting
            rivals = plain[sample_id].rivals[at]
            gap = max(rivals.values()) - rivals.get(other, min(rivals.values()))
            divergences.append({"sample_id": sample_id, "position": at, "gap": gap})
    identical = sum(answer.output_ids == plain[sample_id].output_ids for sample_id, answer in served.items())
    return {"samples": len(served), "identical_outputs": identical, "divergences": divergences}


def _first_difference(one: Sequence[int], other: Sequence[int]) -> tuple[int, int, int] | None:
    """Gives the position, and the token of each."""
    return next(((at, a, b) for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)


def changes_output(check: OutputCheck) -> bool:
    return (count_unexplained(check) or 0) > max(1, MAX_UNEXPLAINED_SHARE * int(check["samples"]))


def count_unexplained(check: OutputCheck) -> int | None:
    """Counts the differing outputs that did not part at a near tie. Results of format 1 don't say."""
    differing: int = check["samples"] - check["identical_outputs"]
    if differing and "divergences" not in check:
        return None
    return differing - sum(each["gap"] <= NEAR_TIE for each in check.get("divergences", ()))


def describe_outputs(check: OutputCheck) -> str:
    """Says how the outputs of a live or served check compare with plain decoding's."""
    text = f"{check['identical_outputs']} of {check['samples']} outputs equal plain decoding"
    unexplained = count_unexplained(check)
    if unexplained is None or check["identical_outputs"] == check["samples"]:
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
