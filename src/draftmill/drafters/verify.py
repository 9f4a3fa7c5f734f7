"""Greedy speculative decoding, for any drafter."""

from collections.abc import Collection, Sequence

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.protocol import Drafter, Verifier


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
            draft = session.propose([*prompt_ids, *output], aux, draft_length).tokens
            # One pass over the newest token and the draft. choices[i] is what the target would put at draft[i],
            # and it stands as long as every draft token before it was right.
            choices, aux = target.append([output[-1], *draft], predictions=len(draft) + 1)
            matched = next((i for i, token in enumerate(draft) if token != choices[i]), len(draft))
            target.drop(len(draft) - matched)
            aux = aux[: matched + 1]

            before = len(output)
            for token in choices[: matched + 1]:
                output.append(token)
                if finished():
                    break
            acceptance.record_step(matched, produced=len(output) - before, context=len(prompt_ids) + before)
    return output, acceptance
