"""Whether the stored final state, through the target's head, explains the tokens that were generated."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from draftmill.integrity.authorship import MIN_SAMPLE_GAIN, POSITIONS, TEMPERATURES, TopChoices, is_clear_gain
from draftmill.integrity.samples import IMPORTED, SOURCE_TEXT, Finding, Generated
from draftmill.integrity.tensors import as_array, in_fp32, lower_median, row_norms
from draftmill.runtime.devices import release_memory
from draftmill.runtime.grouping import group_within
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.weights import capped, read_final_norm, read_head

# Generation and extraction round differently, and in a mixture of experts they can route a token differently.
# So each position has a margin, and a few may miss it.
NEAR_TIE = 0.25
LOGPROB_MARGIN = 0.5
LOGPROB_SHARE = 0.1
RARE_TAIL = 0.01
MAX_UNEXPLAINED = 0.25
NORMED_RMS = (0.8, 1.1)
_LOGITS_AT_ONCE = 16_000_000
LARGE_HEAD = 100_000_000
GPU_BYTES_LEFT_FREE = 16_000_000_000
"""A head of that many weights is too slow on a CPU. The GPU may also hold the target, which must not run short."""


@dataclass(frozen=True)
class Meaning:
    finding: Finding | None
    explained: float
    """The share of the checked positions."""


class MeaningCheck:
    """Shared by all datasets. It loads the head at first use: onto the GPU if it is large and fits with ease."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lock = threading.Lock()
        self._weights: tuple[Tensor, list[np.ndarray]] | None = None

    def release(self) -> None:
        with self._lock:
            self._weights = None
        release_memory()

    def check(
        self, pairs: Sequence[tuple[Generated, SampleStates]], positions: int, temperature: float
    ) -> list[Meaning]:
        head, _ = self._loaded()
        results = []
        for batch in group_within(pairs, max(positions, _LOGITS_AT_ONCE // len(head)), lambda _: positions):
            chosen = [_spread(len(sample.output_ids), positions) for sample, _ in batch]
            rows = torch.cat([states.final[at] for (_, states), at in zip(batch, chosen, strict=True)])
            joined = capped(_logits(rows, head), self._target.shape.logit_cap)
            logits = joined.split([len(at) for at in chosen])  # Each [positions, vocabulary].
            results += [
                self._judge(*pair, at, scores, temperature)
                for pair, at, scores in zip(batch, chosen, logits, strict=True)
            ]
        return results

    def count_top_choices(self, states: SampleStates) -> TopChoices:
        at = _spread(len(states.final), POSITIONS)
        logits = capped(_logits(states.final[at], self._loaded()[0]), self._target.shape.logit_cap)
        is_top = logits.amax(-1, keepdim=True) - logits <= NEAR_TIE  # [positions, vocabulary]
        beside = (states.prompt_length + at[:, None] + torch.tensor([0, -1, 1])).clamp(max=len(states.token_ids) - 1)
        tokens = states.token_ids[beside].long()  # [positions, 3]: each row's own, the one before and the one after.
        found = int(is_top.gather(-1, tokens[:, :1]).sum())
        scores = logits.gather(-1, tokens)
        gains = [_sums(scores[:, side] - scores[:, 0]) for side in (1, 2)]
        expected = [float((logits / t).softmax(-1)[is_top].sum()) if t else len(at) for t in TEMPERATURES]
        return TopChoices(len(at), found, expected, gains)

    def _loaded(self) -> tuple[Tensor, list[np.ndarray]]:
        with self._lock:
            if self._weights is None:
                self._weights = _placed(read_head(self._target)), _norm_divisors(self._target)
            return self._weights

    def _judge(
        self, sample: Generated, states: SampleStates, at: Tensor, logits: Tensor, temperature: float
    ) -> Meaning:
        if sample.revision != self._target.revision:  # Its log-probabilities are another model's.
            sample = replace(sample, logprobs=sample.logprobs[:0])
        code, missed = _misses(sample, at, logits, temperature)
        explained = 1 - missed / len(at)
        count = f"{len(at) - missed} of {len(at)} checked tokens"
        rms = self._rms_without_the_norms_weight(in_fp32(as_array(states.final)[at.numpy()]))
        if rms and not NORMED_RMS[0] < rms < NORMED_RMS[1]:
            message = f"The final state is not from after the final norm: without its weight, the RMS is {rms:.3g}."
            return Meaning(Finding("final_not_normed", message), explained)
        is_imported = sample.revision in (IMPORTED, SOURCE_TEXT)
        if not is_imported and not _too_many(missed, len(at)):
            return Meaning(None, explained)
        for shift, word in ((1, "next"), (-1, "previous")):
            inside = (at + shift >= 0) & (at + shift < len(sample.output_ids))
            if inside.sum() > 2 and (
                _favours_neighbours(sample, at[inside], shift, logits[inside])
                if is_imported
                else _explains(sample, at[inside] + shift, logits[inside], temperature)
            ):
                message = f"Each row of the final state explains the {word} token; in place, they explain {count}."
                return Meaning(Finding("rows_shifted", message), explained)
        if sample.revision == SOURCE_TEXT:
            return Meaning(None, explained)
        if is_imported:  # Its own temperature is unknown, so only tokens that are rare at a high one count.
            message = f"The answer was imported, and is unlike the target's, which explains {count}."
            is_alike = _explains(sample, at, logits, max(1, temperature))
            return Meaning(None if is_alike else Finding("other_weights", message, "warning"), explained)
        if sample.revision != self._target.revision:
            return Meaning(
                Finding("other_weights", f"Other weights answered; these explain {count}.", "warning"), explained
            )
        what = "gives the engine's log-probability for" if code == "logprob_mismatch" else "explains"
        return Meaning(Finding(code, f"The final state {what} only {count}."), explained)

    def _rms_without_the_norms_weight(self, rows: np.ndarray) -> float | None:
        sizes = [lower_median(row_norms([rows / divisor])) for divisor in self._loaded()[1]]
        return min(sizes, key=lambda size: abs(size - 1), default=None)


def _norm_divisors(target: Target) -> list[np.ndarray]:
    """Gives one for each way to read the final norm's weight. A row over it has the unweighted row's RMS as its norm.

    A channel whose weight is nearly zero tells nothing, so it is divided by infinity and not counted.
    """
    weight = read_final_norm(target)
    if weight is None:
        return []
    divisors = []
    for offset in target.family.norm_offsets:
        factor = weight.float() + offset
        used = factor.abs() > 1e-4
        if used.any():
            divisors.append((factor * used.sum().sqrt()).where(used, torch.inf).numpy())
    return divisors


def _placed(head: Tensor) -> Tensor:
    wants_gpu = head.numel() >= LARGE_HEAD and torch.cuda.is_available()
    if wants_gpu and torch.cuda.mem_get_info()[0] > 2 * head.nbytes + GPU_BYTES_LEFT_FREE:
        return head.to("cuda", torch.bfloat16 if head.dtype == torch.bfloat16 else torch.float32)
    return head.float()


def _logits(rows: Tensor, head: Tensor) -> Tensor:
    """[rows, hidden] -> [rows, vocabulary], on the CPU. Stored rows are bf16, so either way the products are exact."""
    if head.dtype == torch.float32:
        return (rows.to(head) @ head.T).cpu()
    return torch.mm(rows.to(head), head.T, out_dtype=torch.float32).cpu()


def _spread(length: int, positions: int) -> Tensor:
    return torch.from_numpy(np.linspace(0, length - 1, min(length, positions)).round().astype(np.int64))


def _too_many(missed: int, checked: int) -> bool:
    return missed > max(1, MAX_UNEXPLAINED * checked)


def _explains(sample: Generated, at: Tensor, logits: Tensor, temperature: float) -> bool:
    return not _too_many(_misses(sample, at, logits, temperature)[1], len(at))


def _favours_neighbours(sample: Generated, at: Tensor, shift: int, logits: Tensor) -> bool:
    """Tells whether the rows suit the tokens next to theirs far better than their own, at whatever temperature."""
    if _explains(sample, at, logits, 0):
        return False
    tokens = torch.tensor(sample.output_ids, dtype=torch.long)
    gains = (logits.gather(-1, tokens[at + shift, None]) - logits.gather(-1, tokens[at, None]))[:, 0]  # [positions]
    return is_clear_gain(len(at), *_sums(gains), least=MIN_SAMPLE_GAIN) or _explains(sample, at + shift, logits, 0)


def _sums(values: Tensor) -> list[float]:
    return [float(values.sum()), float(values.square().sum())]


def _misses(sample: Generated, at: Tensor, logits: Tensor, temperature: float) -> tuple[str, int]:
    """Tells how many of the output's tokens `at` are not explained by `logits`, and by which test."""
    own = logits.gather(-1, torch.tensor(sample.output_ids, dtype=torch.long)[at, None])  # [positions, 1]
    missed = 0
    if not temperature:
        missed = int((logits.amax(-1, keepdim=True) - own > NEAR_TIE).sum())
    if len(sample.logprobs) == len(sample.output_ids) and not _too_many(missed, len(at)):
        reported = sample.logprobs[at.numpy()]  # NaN, where the engine gave none, misses nothing.
        gap = np.abs((own[:, 0] - logits.logsumexp(-1)).numpy() - reported)
        return "logprob_mismatch", max(missed, int((gap > LOGPROB_MARGIN + LOGPROB_SHARE * np.abs(reported)).sum()))
    if temperature:
        # Tokens this unlikely or less are sampled with a chance of `tail`, so sound rows seldom have a small one.
        tail = ((logits / temperature).softmax(-1) * (logits <= own)).sum(-1)
        missed = int((tail < RARE_TAIL).sum())
    return "unexplained_tokens", missed
