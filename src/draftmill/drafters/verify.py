"""Speculative decoding, greedy or sampled, for any drafter."""

from collections.abc import Collection, Sequence

from torch import Tensor

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.protocol import Draft, Drafter, Sampler, Verifier


def speculate(
    target: Verifier,
    drafter: Drafter,
    prompt_ids: Sequence[int],
    *,
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    draft_length: int,
    sampler: Sampler | None = None,
) -> tuple[list[int], Acceptance]:
    """The output is the target's own, or has its distribution, so a drafter changes only how many steps it takes."""
    acceptance = Acceptance(draft_length, samples=1)
    output, aux = _choose(target, prompt_ids, 1, None, sampler)

    def finished() -> bool:
        return output[-1] in stop_token_ids or len(output) >= max_new_tokens

    with drafter.session() as session:
        while not finished():
            draft = session.propose([*prompt_ids, *output], aux, draft_length)
            produced, aux = _verify(target, output[-1], draft, sampler)
            matched, before = len(produced) - 1, len(output)
            for token in produced:
                output.append(token)
                if finished():
                    break
            acceptance.record_step(matched, produced=len(output) - before, context=len(prompt_ids) + before)
    return output, acceptance


def _verify(target: Verifier, newest: int, draft: Draft, sampler: Sampler | None) -> tuple[list[int], Tensor]:
    """One pass over the newest token and the draft. Gives the accepted tokens and the target's own, with states."""
    parents = [-1, *(parent + 1 for parent in draft.parents)] if draft.parents else None
    tokens = [newest, *draft.tokens]
    if sampler and draft.proposal is not None:
        logits, aux = target.logits(tokens, len(tokens))
        choices = _by_rejection(sampler.distribution(logits), draft.tokens, draft.proposal, sampler)
    else:
        choices, aux = _choose(target, tokens, len(tokens), parents, sampler)
    # choices[i] is what the target would put after row i, and stands if the path to that row was right.
    rows = [0, *(index + 1 for index in draft.accepted(lambda path: choices[path[-1] + 1 if path else 0]))]
    target.keep(rows)
    return [choices[row] for row in rows], aux[rows]


def _choose(
    target: Verifier, tokens: Sequence[int], predictions: int, parents: list[int] | None, sampler: Sampler | None
) -> tuple[list[int], Tensor]:
    """To sample from the target, and follow a fixed draft while it agrees, rejects at just the right rate."""
    if sampler is None:
        return target.append(tokens, predictions, parents)
    logits, aux = target.logits(tokens, predictions, parents)
    return sampler.draw(sampler.distribution(logits)).tolist(), aux


def _by_rejection(p: Tensor, drafted: list[int], q: Tensor, sampler: Sampler) -> list[int]:
    """A token that was drawn from q stands with chance p / q, so min(p, q) of it gets through. The rest of p is drawn
    when it falls. `p` has one more row than `q`, for the token after the draft.
    """
    choices = []
    for token, wanted, offered in zip(drafted, p[:-1].cpu(), q.cpu(), strict=True):
        lacking = (wanted - offered).clamp(min=0)
        stands = sampler.uniform() * offered[token] < wanted[token] or not lacking.any()
        choices.append(token if stands else int(sampler.draw(lacking[None])))
    return [*choices, int(sampler.draw(p[-1:]))]
