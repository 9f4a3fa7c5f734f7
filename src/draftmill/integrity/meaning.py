"""Whether the stored final state, through the target's head, explains the tokens that were generated."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from draftmill.integrity.authorship import MIN_SAMPLE_GAIN, POSITIONS, TEMPERATURES, TopChoices, is_clear_gain
from draftmill.integrity.samples import IMPORTED, SOURCE_TEXT, Finding, Generated
from draftmill.integrity.tensors import lower_median, row_norms
from draftmill.runtime.devices import release_memory
from draftmill.runtime.grouping import group_within
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import rows_in_fp32
from draftmill.target import Target
from draftmill.target.weights import capped, read_final_norm, read_head

# Generation and extraction round differently, and in a mixture of experts they can route a token differently.
# So each position has a margin, and a few may miss it.
NEAR_TIE = 0.25
LOGPROB_MARGIN = 0.5
LOGPROB_SHARE = 0.1
RARE_TAIL = 0.01
MAX_UNEXPLAINED = 0.25
_LEAST_LEAD = 3
"""A shift must explain this many more tokens. In an answer such as "100", it explains the repeated ones by chance."""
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


class _Logits:
    """Holds a batch's logits on the head's device, and brings only a few numbers for each position to the host.

    `tokens` is [positions, 3]: each position's own token, the next and the previous. So a shift indexes a column.
    """

    def __init__(self, logits: Tensor, tokens: np.ndarray) -> None:
        self._logits = logits
        self._of_tokens = logits.gather(-1, torch.from_numpy(tokens).to(logits.device))
        figures = torch.cat([self._of_tokens, logits.amax(-1, keepdim=True), logits.logsumexp(-1, keepdim=True)], 1)
        on_host = figures.cpu().numpy()
        self.of_tokens, self.top, self.log_total = on_host[:, :3], on_host[:, 3], on_host[:, 4]
        self._tails: dict[tuple[int, float], np.ndarray] = {}

    def tails(self, shift: int, temperature: float) -> np.ndarray:
        """Gives the chance of sampling a token that is no likelier than the one at that shift."""
        if (shift, temperature) not in self._tails:
            is_rarer = self._logits <= self._of_tokens[:, shift, None]
            tails = ((self._logits / temperature).softmax(-1) * is_rarer).sum(-1)
            self._tails[shift, temperature] = tails.cpu().numpy()
        return self._tails[shift, temperature]


@dataclass(frozen=True)
class _Positions:
    """These are the positions `at` of one output, whose logits are the `rows` of a batch's."""

    sample: Generated
    at: np.ndarray
    logits: _Logits
    rows: np.ndarray

    def with_neighbours(self, shift: int) -> "_Positions":
        inside = (self.at + shift >= 0) & (self.at + shift < len(self.sample.output_ids))
        return replace(self, at=self.at[inside], rows=self.rows[inside])

    def misses(self, shift: int, temperature: float) -> tuple[str, int]:
        """Tells how many of the tokens at that shift are not explained, and by which test."""
        own = self.logits.of_tokens[self.rows, shift]
        missed = 0
        if not temperature:
            missed = int((self.logits.top[self.rows] - own > NEAR_TIE).sum())
        if len(self.sample.logprobs) == len(self.sample.output_ids) and not _too_many(missed, len(self.at)):
            reported = self.sample.logprobs[self.at + shift]  # NaN, where the engine gave none, misses nothing.
            gap = np.abs(own - self.logits.log_total[self.rows] - reported)
            return "logprob_mismatch", max(missed, int((gap > LOGPROB_MARGIN + LOGPROB_SHARE * np.abs(reported)).sum()))
        if temperature:  # Sound rows seldom have a small tail.
            missed = int((self.logits.tails(shift, temperature)[self.rows] < RARE_TAIL).sum())
        return "unexplained_tokens", missed

    def explain(self, shift: int, temperature: float) -> bool:
        return not _too_many(self.misses(shift, temperature)[1], len(self.at))

    def favour_neighbours(self, shift: int) -> bool:
        """Tells whether the rows suit the tokens next to theirs far better than their own, at whatever temperature."""
        if self.explain(0, 0):
            return False
        gains = self.logits.of_tokens[self.rows, shift] - self.logits.of_tokens[self.rows, 0]
        if is_clear_gain(len(self.at), *_sums(gains), least=MIN_SAMPLE_GAIN):
            return True
        lead = self.misses(0, 0)[1] - self.misses(shift, 0)[1]
        return self.explain(shift, 0) and lead >= _LEAST_LEAD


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
        at_once = _LOGITS_AT_ONCE * (4 if head.is_cuda else 1)
        for batch in group_within(pairs, max(positions, at_once // len(head)), lambda _: positions):
            chosen = [_spread(len(sample.output_ids), positions) for sample, _ in batch]
            finals = [rows_in_fp32(states.final, at) for (_, states), at in zip(batch, chosen, strict=True)]
            tokens = [
                sample.output_ids.take(at[:, None] + [0, 1, -1], mode="clip")
                for (sample, _), at in zip(batch, chosen, strict=True)
            ]
            logits = _Logits(self._logits_of(np.concatenate(finals)), np.concatenate(tokens, dtype=np.int64))
            rows = np.split(np.arange(len(logits.top)), np.cumsum([len(at) for at in chosen[:-1]], dtype=int))
            for (sample, _), at, own, final in zip(batch, chosen, rows, finals, strict=True):
                if sample.revision != self._target.revision:  # Its log-probabilities are another model's.
                    sample = replace(sample, logprobs=sample.logprobs[:0])
                results.append(self._judge(_Positions(sample, at, logits, own), final, temperature))
        return results

    def count_top_choices(self, states: SampleStates) -> TopChoices:
        chosen = _spread(len(states.final), POSITIONS)
        logits = self._logits_of(rows_in_fp32(states.final, chosen)).cpu()
        at = torch.from_numpy(chosen)
        is_top = logits.amax(-1, keepdim=True) - logits <= NEAR_TIE  # [positions, vocabulary]
        beside = (states.prompt_length + at[:, None] + torch.tensor([0, -1, 1])).clamp(max=len(states.token_ids) - 1)
        tokens = states.token_ids[beside].long()  # [positions, 3]: each row's own, the one before and the one after.
        found = int(is_top.gather(-1, tokens[:, :1]).sum())
        scores = logits.gather(-1, tokens)
        gains = [_sums((scores[:, side] - scores[:, 0]).numpy()) for side in (1, 2)]
        expected = [float((logits / t).softmax(-1)[is_top].sum()) if t else len(at) for t in TEMPERATURES]
        return TopChoices(len(at), found, expected, gains)

    def _loaded(self) -> tuple[Tensor, list[np.ndarray]]:
        with self._lock:
            if self._weights is None:
                self._weights = _placed(read_head(self._target)), _norm_divisors(self._target)
            return self._weights

    def _logits_of(self, finals: np.ndarray) -> Tensor:
        return capped(_logits(torch.from_numpy(finals), self._loaded()[0]), self._target.shape.logit_cap)

    def _judge(self, positions: _Positions, finals: np.ndarray, temperature: float) -> Meaning:
        sample, at = positions.sample, positions.at
        code, missed = positions.misses(0, temperature)
        explained = 1 - missed / len(at)
        count = f"{len(at) - missed} of {len(at)} checked tokens"
        rms = self._rms_without_the_norms_weight(finals)
        if rms and not NORMED_RMS[0] < rms < NORMED_RMS[1]:
            message = f"The final state is not from after the final norm: without its weight, the RMS is {rms:.3g}."
            return Meaning(Finding("final_not_normed", message), explained)
        is_imported = sample.revision in (IMPORTED, SOURCE_TEXT)
        if not is_imported and not _too_many(missed, len(at)):
            return Meaning(None, explained)
        for shift, word in ((1, "next"), (-1, "previous")):
            inside = positions.with_neighbours(shift)
            if len(inside.at) > 2 and (
                inside.favour_neighbours(shift) if is_imported else inside.explain(shift, temperature)
            ):
                message = f"Each row of the final state explains the {word} token; in place, they explain {count}."
                return Meaning(Finding("rows_shifted", message), explained)
        if sample.revision == SOURCE_TEXT:
            return Meaning(None, explained)
        if is_imported:  # Its own temperature is unknown, so only tokens that are rare at a high one count.
            message = f"The answer was imported, and is unlike the target's, which explains {count}."
            is_alike = positions.explain(0, max(1, temperature))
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
    """[rows, hidden] -> [rows, vocabulary], in fp32 on the head's device. Products of bf16 values are exact in that."""
    if head.dtype == torch.float32:
        return rows.to(head) @ head.T
    return torch.mm(rows.to(head.device).to(head.dtype), head.T, out_dtype=torch.float32)


def _spread(length: int, positions: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, positions)).round().astype(np.int64)


def _too_many(missed: int, checked: int) -> bool:
    return missed > max(1, MAX_UNEXPLAINED * checked)


def _sums(values: np.ndarray) -> list[float]:
    return [float(values.sum()), float(np.square(values).sum())]
