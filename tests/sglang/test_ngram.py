"""The n-gram corpus against the C++ one in SGLang's wheel, which compiles it on first use."""

import itertools
import json
import os
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from draftmill.drafters.ngram.sglang_format import external_corpus
from tests.support.models import SMOLLM
from tests.support.ngram import PlainCorpus, replay, sample_set_of, scenario

pytestmark = pytest.mark.sglang

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("SGLANG_VENV", ROOT / ".venv-sglang")).absolute() / "bin"
KINDS = list(itertools.product(["BFS", "PROB"], [False, True], [False, True]))
SEEDS = range(40)
SMALL = {"max_depth": 6, "min_breadth": 1, "max_breadth": 10, "draft_tokens": 8, "capacity": 1000}
REFUSED = [{"max_depth": 1}, {"min_breadth": 0}, {"min_breadth": 11}, {"draft_tokens": 0}, {"match_type": "DFS"}]
ODD_TEXTS = ["one\u2028two\u2029\x85\x0b", "", "lone \ud83d and paired \ud83d\ude00", " ", "a\r\nb\0", "<|im_end|>é"]
LATE_ANCHOR = [
    ["put", [[3, 9]]],
    ["get", ["a"], [[1, 2]], [2]],
    ["put", [[1, 2, 3, 4], [3, 9]]],
    ["get", ["a"], [[1, 2, 3]], [3]],
]


def paths(trees):
    """As the oracle gives them: read from the mask, with the padding."""
    rows = zip(trees.tokens, trees.mask, strict=True)
    return [sorted(tokens[seen].tolist() for seen in mask) for tokens, mask in rows]


def our_paths(job, documents=None):
    corpus = sample_set_of(job["settings"], documents or job.get("documents"))
    return [paths(trees) for kind, _, trees in replay(corpus, job["operations"]) if kind == "get"]


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """Every job of this file, and SGLang's answers: one process does them all, as it is slow to start."""
    folder, jobs = tmp_path_factory.mktemp("ngram"), {}
    for (match_type, evicting, external), seed in itertools.product(KINDS, SEEDS):
        made = scenario(seed, match_type, evicting=evicting, external=external, steps=100, orderly=True)
        job = dict(zip(["settings", "documents", "operations"], made, strict=True))
        jobs[f"{match_type} {evicting} {external} {seed}"] = job
    for change in REFUSED:
        jobs[str(change)] = {"settings": SMALL | change, "operations": []}
    jobs["late anchor"] = {"settings": SMALL | {"draft_tokens": 2}, "operations": LATE_ANCHOR}

    encode = partial(AutoTokenizer.from_pretrained(SMOLLM).encode, add_special_tokens=False)
    prose = [(ROOT / "docs/reference" / page).read_text() for page in ("commands.md", "store.md", "recipes.md")]
    texts = [*ODD_TEXTS, "\n".join(prose[:2]) * 2, *prose[0].split("\n\n")]
    limit = external_corpus(texts, encode, 10**7).tokens
    export = external_corpus([*texts, "no room for this"], encode, limit)
    (folder / "corpus.jsonl").write_bytes(export.jsonl)
    learnt, read = encode(prose[1]), encode(prose[2])[:600]
    operations = [["put", [learnt]], *(["get", ["a"], [read[:end][-18:]], [end]] for end in range(1, len(read)))]
    for name, match_type, allowed in [("BFS", "BFS", limit), ("PROB", "PROB", limit), ("over", "BFS", limit - 1)]:
        settings = SMALL | {"max_depth": 18, "match_type": match_type, "capacity": 15_000, "external_budget": 3}
        file = [str(folder / "corpus.jsonl"), SMOLLM, allowed]
        jobs[f"export {name}"] = {"settings": settings, "operations": operations, "file": file}

    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [BIN / "python", Path(__file__).with_name("ngram_oracle.py"), "jobs.json", "answers.json"]
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}  # For ninja.
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    answers = json.loads((folder / "answers.json").read_text())
    return SimpleNamespace(jobs=jobs, answers=answers, export=export, limit=limit)


@pytest.mark.parametrize(("match_type", "evicting", "external"), KINDS)
def test_every_tree_has_the_paths_that_sglang_finds_for_a_new_request(sglang, match_type, evicting, external):
    for seed in SEEDS:
        name = f"{match_type} {evicting} {external} {seed}"
        assert our_paths(sglang.jobs[name]) == sglang.answers[name]["fresh"], name


def sglang_holds_every_anchor(job):
    """For each draft. SGLang never looks again for a missing suffix, so its match grows by at most a token a token."""
    plain, states = PlainCorpus(job["settings"]), {}
    for kind, *arguments in job["operations"]:
        if kind == "put":
            for tokens in arguments[0]:
                plain.put(tokens)
        elif kind == "erase":
            states = {name: state for name, state in states.items() if name not in arguments[0]}
        elif kind == "reset":
            plain, states = PlainCorpus(job["settings"]), {}
        else:
            for name, tail, total in zip(*arguments, strict=True):
                usable = tuple(tail[1 - job["settings"]["max_depth"] :])
                held = present = sum(usable[start:] in plain.grams for start in range(len(usable)))
                if name in states and total >= states[name][1]:
                    held = min(present, states[name][0] + total - states[name][1])
                states[name] = held, total
                yield held == present


@pytest.mark.parametrize(("match_type", "evicting", "external"), KINDS)
def test_sglangs_stateful_trees_differ_only_where_it_has_missed_an_anchor(sglang, match_type, evicting, external):
    comparable = []
    for seed in SEEDS:
        name = f"{match_type} {evicting} {external} {seed}"
        job, theirs = sglang.jobs[name], itertools.chain(*sglang.answers[name]["stateful"])
        drafts = zip(itertools.chain(*our_paths(job)), theirs, sglang_holds_every_anchor(job), strict=True)
        for our_tree, their_tree, complete in drafts:
            assert our_tree == their_tree or not complete, name
            comparable.append(complete)
    assert sum(comparable) > 0.75 * len(comparable)


def test_sglang_overlooks_a_suffix_that_arrives_after_it_was_missing(sglang):
    answer = sglang.answers["late anchor"]
    assert answer["stateful"][-1] == [[[3], [3, 9]]]
    assert our_paths(sglang.jobs["late anchor"])[-1] == answer["fresh"][-1] == [[[3], [3, 4]]]


@pytest.mark.parametrize("change", REFUSED, ids=str)
def test_both_refuse_the_same_settings(sglang, change):
    assert "must be" in sglang.answers[str(change)]["error"].lower()
    with pytest.raises(ValueError, match=next(iter(change))):
        sample_set_of(SMALL | change)


def test_the_loader_reads_our_export_right_at_its_limit(sglang):
    export, answer = sglang.export, sglang.answers["export BFS"]
    assert answer["tokens"] == export.tokens == sglang.limit
    runs = itertools.groupby(answer["ids"], key=lambda token: token >= 0)
    assert [list(run) for is_text, run in runs if is_text] == export.documents
    assert "exceeds the configured token limit" in sglang.answers["export over"]["error"]


@pytest.mark.parametrize("match_type", ["BFS", "PROB"])
def test_real_text_drafts_alike_from_the_loaded_export(sglang, match_type):
    name = f"export {match_type}"
    assert our_paths(sglang.jobs[name], sglang.export.documents) == sglang.answers[name]["stateful"]
