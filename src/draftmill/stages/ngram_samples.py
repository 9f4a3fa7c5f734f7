"""What the n-gram stage learns from and is measured on. They are EAGLE-3's two sides, told from the tokens alone."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np

from draftmill.engines import TokenIds
from draftmill.integrity.structure import check_structure
from draftmill.progress import raise_if_stopped
from draftmill.recipe import Recipe
from draftmill.stages.corpus import overlaps, split_boundary, why_unfit
from draftmill.stages.preflight import Checked
from draftmill.stages.stored_samples import Answered
from draftmill.store.tables import read_rows
from draftmill.target import defaults

TUNING_SHARE, MOST_TUNING_TOKENS = 0.15, 20_000


@dataclass(frozen=True)
class Text:
    dataset: str
    split_key: float
    tokens: TokenIds
    prompt_length: int

    @property
    def output(self) -> TokenIds:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class Sides:
    learnt: list[Text]
    tuning: list[Text]
    """Of the training side too. Settings are chosen on these, so that the held-out τ flatters none."""
    held_out: list[Text]

    @classmethod
    def of(cls, recipe: Recipe, checked: Checked, datasets: list[Answered]) -> Self:
        """`datasets` are in the order of `by_claim`."""
        share = defaults.held_out(recipe.training, checked.target.shape)
        texts = _sound_texts(recipe, checked, datasets, share)
        boundary = split_boundary({text.split_key for text in texts}, share)
        training = [text for text in texts if text.split_key >= boundary]
        by_key = sorted(training, key=lambda text: text.split_key)
        sizes = np.cumsum([len(text.output) for text in by_key])
        last = by_key[np.searchsorted(sizes, min(MOST_TUNING_TOKENS, TUNING_SHARE * sizes[-1]))].split_key
        return cls(
            [text for text in training if text.split_key > last],
            [text for text in training if text.split_key <= last],
            [text for text in texts if text.split_key < boundary],
        )


def _sound_texts(recipe: Recipe, checked: Checked, datasets: list[Answered], held_out_share: float) -> list[Text]:
    """From each dataset in turn: all that is held out, and as much else as can be used. A loop would flatter τ."""
    texts = []
    room = recipe.ngram.corpus_tokens + MOST_TUNING_TOKENS
    weights = recipe.weights
    owners = {row["sample_id"]: data for data in datasets[::-1] for row in read_rows(data.generations, ["sample_id"])}
    for samples in zip_longest(*(dataset.samples() for dataset in datasets)):
        raise_if_stopped()
        for dataset, sample in zip(datasets, samples, strict=True):
            if sample is None or owners[sample.sample_id] is not dataset:
                continue
            trains = sample.split_key >= held_out_share
            if (
                (trains and (room <= 0 or not weights[dataset.name]))
                or why_unfit(len(sample.output_ids), sample.finish_reason, keep_cut_off=recipe.training.keep_cut_off)
                or overlaps(sample.prompt, checked.benchmarks)
                or any(f.severity == "error" for f in check_structure(sample, checked.target, checked.template))
            ):
                continue
            room -= trains * len(sample.output_ids)
            tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
            texts.append(Text(dataset.name, sample.split_key, tokens, len(sample.prompt_ids)))
    return texts
