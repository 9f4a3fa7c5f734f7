"""Whether the target could have written a dataset's imported answers.

It goes by how often an answer's token is the target's top choice. That needs the temperature: a model is well
calibrated on a sibling's text, so the sibling's greedy answers look just like its own sampled ones.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2)
SAMPLES = 32
POSITIONS = 64
# Quantised serving and a text's other tokenization cost a few top choices too.
MAX_SHORTFALL = 0.04
STANDARD_ERRORS = 3
# A shift shows as a mean gain in log-probability, of so many standard errors.
MIN_SAMPLE_GAIN = 1.0
MIN_DATASET_GAIN = 0.25
GAIN_ERRORS = 4.5
FEWEST_GAINS = 8


@dataclass(frozen=True)
class TopChoices:
    tokens: int
    found: int
    """How many of the tokens are the target's top choice, or nearly tied with it."""
    expected: list[float]
    """How many would be, had the target sampled them at each of `TEMPERATURES`."""
    gains: list[list[float]]
    """These sum, plain and squared, how much the rows' logits favour the token before their own and the one after."""

    @classmethod
    def total(cls, counts: Iterable[Self]) -> Self:
        counts = list(counts)
        expected = [sum(each.expected[n] for each in counts) for n in range(len(TEMPERATURES))]
        gains = sum((np.array(each.gains) for each in counts), np.zeros((2, 2))).tolist()
        return cls(sum(each.tokens for each in counts), sum(each.found for each in counts), expected, gains)

    @property
    def are_shifted(self) -> bool:
        """Whoever wrote the answers, a row suits its own token best. One sampled answer can be too short to show it."""
        return any(is_clear_gain(self.tokens, *sums, least=MIN_DATASET_GAIN) for sums in self.gains)


def is_clear_gain(count: int, total: float, squares: float, *, least: float) -> bool:
    """Tells whether `count` gains, with this sum and sum of squares, have a mean above `least` that chance can't
    explain."""
    if count < FEWEST_GAINS:
        return False
    variance = max(squares - total**2 / count, 0) / (count - 1)
    return total / count > max(least, GAIN_ERRORS * math.sqrt(variance / count))


@dataclass(frozen=True)
class Authorship:
    description: str
    is_foreign: bool


def judge_authorship(stats: Mapping[str, Any], assumed_temperature: float) -> Authorship | None:
    """Reads a validation's stats. `assumed_temperature` is for the rows that state none."""
    stored = stats.get("top_choices")
    if not stored or not stored["tokens"]:
        return None
    counts = TopChoices(**stored)
    shares = np.array(counts.expected) / counts.tokens
    found = counts.found / counts.tokens
    stated, rows = zip(*stats["stated_temperatures"], strict=True)
    temperatures = [assumed_temperature if each is None else each for each in stated]
    expected = float(np.average(np.interp(temperatures, TEMPERATURES, shares), weights=rows))
    at = f"temperature {temperatures[0]:g}" if len(set(temperatures)) == 1 else "their temperatures"
    figures = (
        f"{found:.0%} of {counts.tokens:,} checked tokens are the target's top choice, "
        f"against {expected:.0%} in its own answers at {at}"
    )
    noise = math.sqrt(max(found * (1 - found), 1 / counts.tokens) / counts.tokens)
    if expected - found <= max(MAX_SHORTFALL, STANDARD_ERRORS * noise):
        return Authorship(f"the target explains the imported answers: {figures}", is_foreign=False)
    warning = f"another model seems to have written the imported answers, which makes a worse drafter: {figures}"
    if None in stated and found >= shares[TEMPERATURES.index(1.25)]:
        fitting = np.interp(-found, -shares, TEMPERATURES)
        warning += f". If the target did sample them, at about {fitting:.1f}, say so with answer_temperature"
    return Authorship(warning, is_foreign=True)
