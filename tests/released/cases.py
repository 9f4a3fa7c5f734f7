"""What the released store holds. Both the script that wrote it and the tests read this, so it uses released calls."""

from dataclasses import replace
from pathlib import Path

from draftmill.engines.factory import make_engine
from draftmill.inspection.lookup import Lookup
from draftmill.recipe import load_recipe
from draftmill.stages.evaluate import evaluate_spec
from draftmill.stages.export import export_spec
from draftmill.stages.extract import extract_spec
from draftmill.stages.generate import generate_spec
from draftmill.stages.ngram import ngram_spec
from draftmill.stages.preflight import open_recipe
from draftmill.stages.tokenize import tokenize_spec
from draftmill.stages.train import train_spec
from draftmill.stages.validate import validate_spec

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")

FINISHED = {
    "bf16": [],
    "zstd": ["extraction.codec=zstd"],
    "int8": ["extraction.codec=int8"],
    "one pass": ["extraction.mode=one_pass", "extraction.layers=[1, 3, 6]"],
    "online": ["extraction.mode=online"],
}
KILLED = ["training.epochs=3", "training.checkpoint_minutes=0"]
KILLED_AT_STEP = 3

KIMI_SHAPE = {"num_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "num_heads": 64, "vocab_size": 163840}
DEFAULTS = ["generation={}", "extraction={}", "training={}", "ngram={}", "evaluation={}"]
VARIATIONS = {
    "defaults": [],
    "sglang": ["engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"],
    "sampled": ["generation={temperature: 0.6, top_p: 0.9, seed: 3}", "evaluation.temperature=1"],
    "online": ["extraction={mode: online, codec: int8}"],
    "plain": ["training={optimizer: adamw, initialisation: head, validation: 0, state_loss: 0, weight_decay: 0}"],
    "options": ["training={loss: lk_log, fp8: true, initialisation: random, validation: 0.1, keep_cut_off: false}"],
    "weighted": ["datasets.sums.weight=2", "training={teacher_temperature: 0.5, state_noise: 1, train_head: false}"],
}


def fingerprints(recipe_file):
    """Each stage's, for a small and a large target. The upstream artifacts are always those of the bf16 run."""
    stored_recipe = load_recipe(recipe_file)
    checked = open_recipe(stored_recipe)
    stored = Lookup(stored_recipe, checked)
    datasets = [stored.dataset(dataset) for dataset in stored_recipe.datasets]
    _, trained, exported = stored.drafter(datasets)
    first, small = datasets[0], checked.target
    found = {}
    for size, target in {"small": small, "large": replace(small, shape=replace(small.shape, **KIMI_SHAPE))}.items():
        for name, overrides in VARIATIONS.items():
            recipe = load_recipe(recipe_file, [*DEFAULTS, *overrides])
            corpus, kind = Lookup(recipe, checked).corpus(datasets), recipe.engine.kind
            specs = [
                tokenize_spec(recipe.datasets[0], "source", target, checked.template),
                generate_spec(recipe.generation, target, kind, first.prompts, first.name),
                ngram_spec(recipe, replace(checked, target=target), [data.answered for data in datasets]),
                extract_spec(recipe.extraction, target, kind, first.generations, first.name),
                validate_spec(recipe.validation, target, first.extracted),
                train_spec(recipe.training, target, corpus),
                export_spec(target, trained, recipe.export),
                evaluate_spec(recipe.evaluation, make_engine(target, recipe.engine, None), corpus, exported),
            ]
            found[f"{size} {name}"] = {spec.stage: spec.fingerprint for spec in specs}
    return found
