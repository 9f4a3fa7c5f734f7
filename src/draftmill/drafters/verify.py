"""Greedy speculative decoding, for any drafter."""

from collections.abc import Collection, Sequence

from torch import Tensor

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.protocol import Draft, Drafter, Verifier


def speculate(
    target: Verifier,
    drafter: Drafter,
    prompt_ids: Sequence[int],
    *,
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    draft_length: int,
) -> tuple[list[int], Acceptance]:
    """Every output token is the target's own choice, so a drafter changes only how many steps it takes."""
    acceptance = Acceptance(draft_length, samples=1)
    output, aux = target.append(prompt_ids, predictions=1)

    def finished() -> bool:
        return output[-1] in stop_token_ids or len(output) >= max_new_tokens

    with drafter.session() as session:
        while not finished():
            draft = session.propose([*prompt_ids, *output], aux, draft_length)
            produced, aux = _verify(target, output[-1], draft)
            matched, before = len(produced) - 1, len(output)
            for token in produced:
                output.append(token)
                if finished():
                    break
            acceptance.record_step(matched, produced=len(output) - before, context=len(prompt_ids) + before)
    return output, acceptance


def _verify(target: Verifier, newest: int, draft: Draft) -> tuple[list[int], Tensor]:
    """One pass over the newest token and the draft. Gives the accepted tokens and the target's own, with states."""
    parents = [-1, *(parent + 1 for parent in draft.parents)] if draft.parents else None
    choices, aux = target.append([newest, *draft.tokens], len(draft.tokens) + 1, parents)
    # choices[i] is what the target would put after row i, and stands if the path to that row was right.
    rows = [0, *(index + 1 for index in draft.accepted(lambda path: choices[path[-1] + 1 if path else 0]))]
    target.keep(rows)
    return [choices[row] for row in rows], aux[rows]
