"""The quality run's stored states, for the benchmarks that train on them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from draftmill.lookup import Lookup
from draftmill.recipe import Recipe, load_recipe
from draftmill.data.corpus import Corpus
from draftmill.planning.preflight import Checked, open_recipe

RECIPE = Path(__file__).with_name("quality.yaml")


def parser_with_overrides(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    return parser


def open_run(overrides: Sequence[str], file: Path = RECIPE) -> tuple[Recipe, Checked, Corpus]:
    recipe = load_recipe(file, overrides)
    lookup = Lookup(recipe, checked := open_recipe(recipe))
    if (corpus := lookup.corpus([lookup.dataset(dataset) for dataset in recipe.datasets])) is None:
        raise SystemExit(f"first run: draftmill run {file} --until validate, with the same --set")
    return recipe, checked, corpus
