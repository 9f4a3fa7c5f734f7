"""Folders, globs, S3, the hub and the catalog."""

import json
import random
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from draftmill.errors import DataError, SourceUnreachableError
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, load_recipe
from draftmill.recipe.datasets import CATALOG
from draftmill.stages.tokenize import tokenize
from tests.support.project import write_jsonl
from tests.support.reading import read


def save(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **options)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        write_jsonl(path, rows)
    return path


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def identity(source):
    return resolve_source(DatasetSettings(name="test", source=str(source))).identity()


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my [data]"
    save(root / "train.jsonl", prompts("a", ""))
    save(root / "more" / "test.parquet", prompts("b"))
    for name in ("README.md", "LICENSE.txt", ".cache/x.jsonl", "dataset_info.json", "notes.docx", "notes.txt"):
        save(root / name, prompts("not a prompt"))
    return root


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_file_a_folder_and_a_glob(folder, request, on_s3):
    root = str(folder)
    if on_s3:
        root = request.getfixturevalue("bucket")
        for file in filter(Path.is_file, folder.rglob("*")):
            fsspec.filesystem("s3").pipe_file(f"{root}/{file.relative_to(folder)}", file.read_bytes())

    whole = read(root)
    assert (whole.texts, str(whole.rejects[0].place)) == (["b", "a"], "train.jsonl, line 2")
    assert read(f"{root}/train.jsonl").texts == read(root, split="train").texts == ["a"]
    assert read(f"{root}/**/*.parquet").texts == read(root, files="more/*").texts == ["b"]
    for missing, cause in [("/*.csv", "nothing matches"), ("/gone.jsonl", "no such|has no JSON")]:
        with pytest.raises(DataError, match=cause):
            read(root + missing)

    before = identity(root)
    with fsspec.open(f"{root}/train.jsonl", "w", expand=False) as file:
        file.write(json.dumps({"prompt": "c"}) + "\n" + json.dumps({"prompt": ""}) + "\n")
    assert identity(root) != before


def test_a_wrong_s3_key_or_bucket_is_named_without_the_secret(bucket, s3_server, monkeypatch):
    from tests.support.s3 import use_environment

    with pytest.raises(DataError, match="no such bucket"):
        read("s3://no-such-bucket/a.jsonl")
    use_environment(monkeypatch, s3_server | {"AWS_SECRET_ACCESS_KEY": "wrongsecret"})
    with pytest.raises(DataError, match=r"signature|Forbidden") as raised:
        read(f"{bucket}/a.jsonl")
    assert "wrongsecret" not in str(raised.value)


def test_a_limit_takes_the_top_and_a_shuffle_a_sample_that_added_rows_hardly_disturb(tmp_path):
    file = save(tmp_path / "p.jsonl", prompts(*map(str, range(1000))))
    assert read(file, limit=3).texts == ["0", "1", "2"]
    sample = read(file, limit=100, shuffle=True).texts
    assert {int(text) // 100 for text in sample} == set(range(10))
    assert sample == read(save(tmp_path / "p.parquet", prompts(*map(str, range(1000)))), limit=100, shuffle=True).texts
    assert sample != read(file, limit=100, shuffle=True, seed=1).texts
    grown = read(save(file, prompts(*map(str, range(1020)))), limit=100, shuffle=True).texts
    assert all(text in sample or int(text) >= 1000 for text in grown)


def card(**configs):
    entries = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': entries})}---\n"


# Each set's files as published: those to read, look-alikes that must not be, and the card.
LAYOUTS = {
    "B1_glaive": (["glaive-function-calling-v2.json"], [], None),
    "B2_opencodeinstruct": (
        [f"data/train-0000{n}-of-00002.parquet" for n in (0, 1)],
        [],
        card(train={"train": "data/train-*"}),
    ),
    "B3_magicoder": (["data-evol_instruct-decontaminated.jsonl"], [], None),
    "B4_mixturethoughts": (
        ["math/train-00000-of-00001.parquet"],
        ["all/train-00000-of-00001.parquet", "code/train-00000-of-00001.parquet"],
        card(**{name: {"train": f"{name}/train-*"} for name in ("all", "code", "math")}),
    ),
    "B5_openthoughts": (
        ["metadata/train-00000-of-00001.parquet"],
        ["data/train-00000-of-00001.parquet"],
        card(default={"train": "data/train-*"}, metadata={"train": "metadata/train-*"}),
    ),
    "B6_ultrachat": (
        ["data/train_sft-00000-of-00001-a3ec.parquet"],
        ["data/train_gen-00000-of-00001-b4fd.parquet", "data/test_sft-00000-of-00001-c5fe.parquet"],
        card(default={split: f"data/{split}-*" for split in ("train_sft", "test_sft", "train_gen")}),
    ),
    "B7_sharegpt": (["ShareGPT_V4.3_unfiltered_cleaned_split.json"], ["ShareGPT_2023.05.08v0_Wasteland.json"], None),
    "B8_sweagent": ([f"data/train-0000{n}-of-00002.parquet" for n in (0, 1)], [], None),
}


@pytest.mark.parametrize("name", CATALOG)
def test_a_name_is_enough_for_each_set_of_the_catalog(hub, name):
    demo = next(Path(dataset.source) for dataset in load_recipe("demo").datasets if dataset.name == name)
    if demo.suffix == ".parquet":
        rows = pq.read_table(demo).to_pylist()
    else:
        text = demo.read_text()
        rows = json.loads(text) if demo.suffix == ".json" else [json.loads(line) for line in text.splitlines()]
    wanted, others, readme = LAYOUTS[name]
    repo = hub.folder / CATALOG[name]["source"].removeprefix("hf://")
    for index, file in enumerate(wanted):
        save(repo / file, rows[index :: len(wanted)])
    for file in others:
        save(repo / file, prompts("from the wrong file"))
    if readme:
        (repo / "README.md").write_text(readme)

    found = read(name=name)
    assert {prompt.id for prompt in found.prompts} == {prompt.id for prompt in read(demo, name=name).prompts}
    assert {prompt.id for prompt in found.prompts} == {prompt.id for prompt in read(repo, name=name).prompts}
    count = {"B1": 24, "B2": 64, "B3": 48, "B4": 48, "B5": 48, "B6": 64, "B7": 64, "B8": 24}[name[:2]]
    assert (found.tally.rows_kept, found.tally.unusable_share, sorted(hub.bytes_sent)) == (count, 0, wanted)
    assert any(kept.turn > 1 for kept in found.kept) == (name[:2] in ("B1", "B6", "B7", "B8"))
    assert len(read(name=name, limit=7).prompts) == 7


def test_a_sample_comes_from_many_files_and_fetches_little_of_them(hub):
    noise = random.Random(0)
    for topic in range(8):
        rows = [
            {"input": f"{topic} {noise.randbytes(200).hex()}", "output": noise.randbytes(800).hex(), "keep": n % 4 == 0}
            for n in range(2000)
        ]
        save(hub.folder / f"a/b/data/train-{topic}.parquet", rows, row_group_size=100)
    total = sum(file.stat().st_size for file in hub.files("a/b").values())

    sample = read("hf://a/b", limit=200).texts
    assert (len(sample), {text[0] for text in sample}) == (200, set("01234567"))
    assert sum(hub.bytes_sent.values()) < total / 15
    assert sample == read("hf://datasets/a/b", limit=200).texts
    # A filter takes more rounds, and still meets the quota.
    assert len(read("hf://a/b", limit=1000, where={"keep": True}).texts) == 1000


def test_a_new_commit_is_noticed_and_a_pinned_one_needs_no_hub(project, hub):
    stages = project.stages()

    def tokenized(**keys):
        dataset = DatasetSettings(name="set", source="hf://a/b", **keys)
        return tokenize(stages.store, dataset, stages.target, stages.template)

    save(hub.folder / "a/b/train.jsonl", prompts("a"))
    first = hub.commit("a/b")
    assert tokenized().manifest.spec.settings["source"]["commit"] == first
    assert tokenized().cached
    save(hub.folder / "a/b/train.jsonl", prompts("a", "b"))
    assert tokenized().manifest.rows == 2
    hub.requests = 0
    assert (tokenized(revision=first).manifest.rows, hub.requests) == (1, 0)


@pytest.mark.parametrize(
    ("keys", "failure", "cause"),
    [
        ({"source": "hf://a/gone"}, None, "neither a file nor a dataset"),
        ({"revision": "v9"}, None, "no revision v9"),
        ({}, None, "set `config` to one of x, y"),
        ({"config": "x", "split": "dev"}, None, "set `split` to one of train"),
        ({}, (403, "GatedRepo"), "gated"),
        ({}, (503, ""), "HTTP 503"),
    ],
)
def test_the_hubs_refusals_name_the_remedy(hub, keys, failure, cause):
    save(hub.folder / "a/b/x/train.jsonl", prompts("a"))
    (hub.folder / "a/b/README.md").write_text(card(x={"train": "x/*"}, y={"train": "y/*"}))
    hub.failure = failure
    with pytest.raises(DataError, match=cause) as raised:
        read(**{"source": "hf://a/b", **keys})
    assert isinstance(raised.value, SourceUnreachableError) == (cause == "HTTP 503")


def test_a_folder_of_trajectories_is_read_without_the_agents_results(tmp_path):
    (tmp_path / "preds.json").write_text('{"fix-1": {"model_patch": ""}}')
    (tmp_path / "fix-1.traj").write_text('{"history": [{"role": "user", "content": "Fix it"}]}')
    found = read(tmp_path)
    assert (found.texts, found.rejects) == (["Fix it"], [])
