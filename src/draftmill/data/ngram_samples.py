"""What the n-gram drafter learns from and is measured on: the trained drafters' split, told from the tokens alone."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from draftmill.data.corpus import overlaps, split_boundary, why_unfit
from draftmill.data.dataset import DatasetChain
from draftmill.drafters.baseline import Sides, Text
from draftmill.integrity.checker import Checker
from draftmill.progress import raise_if_stopped
from draftmill.prompts.overlap import Benchmarks
from draftmill.recipe import Recipe
from draftmill.store.tables import read_rows
from draftmill.target import defaults

TUNING_SHARE, MOST_TUNING_TOKENS = 0.15, 20_000


def split_texts(
    recipe: Recipe, checker: Checker, benchmarks: Benchmarks | None, datasets: Sequence[DatasetChain]
) -> Sides:
    """Splits the sound samples three ways. `datasets` are in the order of `by_claim`."""
    share = defaults.held_out(recipe.training, checker.target.shape)
    texts = _sound_texts(recipe, checker, benchmarks, datasets, share)
    boundary = split_boundary({text.split_key for text in texts}, share)
    training = [text for text in texts if text.split_key >= boundary]
    by_key = sorted(training, key=lambda text: text.split_key)
    sizes = np.cumsum([len(text.output) for text in by_key])
    last = by_key[np.searchsorted(sizes, min(MOST_TUNING_TOKENS, TUNING_SHARE * sizes[-1]))].split_key
    return Sides(
        [text for text in training if text.split_key > last],
        [text for text in training if text.split_key <= last],
        [text for text in texts if text.split_key < boundary],
    )


def _sound_texts(
    recipe: Recipe,
    checker: Checker,
    benchmarks: Benchmarks | None,
    datasets: Sequence[DatasetChain],
    held_out_share: float,
) -> list[Text]:
    """Takes from each dataset in turn: all that is held out, and as much else as is used. A loop would flatter τ."""
    texts = []
    tokens_left = recipe.ngram.corpus_tokens + MOST_TUNING_TOKENS
    weights = recipe.weights
    owners = {row["sample_id"]: data for data in datasets[::-1] for row in read_rows(data.generations, ["sample_id"])}
    for samples in zip_longest(*(dataset.samples() for dataset in datasets)):
        raise_if_stopped()
        for dataset, sample in zip(datasets, samples, strict=True):
            if sample is None or owners[sample.sample_id] is not dataset:
                continue
            trains = sample.split_key >= held_out_share
            if (
                (trains and (tokens_left <= 0 or not weights[dataset.name]))
                or why_unfit(len(sample.output_ids), sample.finish_reason, keep_cut_off=recipe.training.keep_cut_off)
                or overlaps(sample.prompt, benchmarks)
                or any(f.severity == "error" for f in checker.check_tokens(sample).findings)
            ):
                continue
            tokens_left -= trains * len(sample.output_ids)
            tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
            texts.append(Text(dataset.name, sample.split_key, tokens, len(sample.prompt_ids), sample.sample_id))
    return texts
