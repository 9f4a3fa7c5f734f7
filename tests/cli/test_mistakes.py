"""A mistake gets one line that names its key, before any heavy work."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers import GemmaConfig

from draftmill.cli import main
from tests.support.models import TINY, save_tiny_model


@pytest.fixture
def refusal(project, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(project.folder)

    def refusal(override):
        capsys.readouterr()
        assert main(["run", str(project.recipe_file), "--json", "--set", override]) == 2
        output, errors = capsys.readouterr()
        (line,) = [line for line in errors.splitlines() if not line.startswith("checksum the target")]
        assert list(json.loads(output)) == ["error"]
        assert not project.store.exists()
        return line.removeprefix("draftmill: ")

    return refusal


@pytest.mark.parametrize(
    ("override", "start"),
    [
        ("training.epoch=1", "training.epoch: unknown key"),
        ("datasets.stories.source=gone.jsonl", "datasets.stories.source: no such file"),
        ("datasets.stories.source=a*.csv", "datasets.stories.source: nothing matches"),
        ("datasets.stories.source=recipe.yaml", "datasets.stories.source: "),
        ("extraction.layers=[2, 4, 8]", "extraction.layers: 8 is out of range; the target has layers 0 to 7"),
        ("extraction.layers=[-1, 4, 5]", "extraction.layers: -1 is out of range"),
        ("training.draft_vocab_size=321", "training.draft_vocab_size: 321 is more"),
        ("training.epochs=0", "training.epochs: without training.init, give 1 or more"),
        ("training.attention=mla", "training.attention: mla takes its sizes from the target"),
        ("training.init=./gone", "training.init: "),
        ("target.model=./gone", "target.model: no such folder"),
        ("target.model=.", "target.model: "),
        ("target.model=not a model id", "target.model: not a model id is neither"),
        ("target.revision=main", "target.revision: a folder has no revisions"),
        ("engine={kind: sglang, launch: {python: ./gone}}", "engine.launch.python: no such program"),
        ("engine={kind: sglang, urls: ['http://127.0.0.1:1']}", "engine.spool: "),
        ("training.exclude=recipe.yaml", "training.exclude: "),
        ("datasets=[B1_glaiv]", "datasets.B1_glaiv.source: this key is required, unless the name is one of B1_glaive"),
        ("target.thinking=true", "target.thinking: the chat template has no switch"),
        ("store=s3://YOUR_BUCKET/a", "store: name a bucket of your own"),
        ("store=sums.jsonl/store", "store: can't write to"),
    ],
)
def test_a_mistake(refusal, override, start):
    assert refusal(override).startswith(start)


def test_a_model_with_no_chat_template(refusal, project):
    line = refusal(f"target.model={save_tiny_model(project.folder / 'base', template=None)}")
    assert line.startswith("target.model: ")
    assert "no chat template" in line


def test_a_model_that_sglang_may_number_otherwise(refusal, project):
    line = refusal(f"target.model={save_tiny_model(project.folder / 'gemma', GemmaConfig(**TINY, head_dim=16))}")
    assert line.startswith("target.model: SGLang's layer numbers are not known for GemmaForCausalLM")


def test_weights_that_were_cut_short(refusal, project, tiny_model):
    weights = shutil.copytree(tiny_model, project.folder / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:50_000])
    assert "are damaged" in refusal(f"target.model={weights.parent}")


def test_a_models_own_code_does_not_run_unasked(refusal, project, tiny_model):
    folder = shutil.copytree(tiny_model, project.folder / "custom")
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "custom.Odd"}}))
    assert refusal(f"target.model={folder}").startswith("target.trust_remote_code: ")
    assert not (folder / "ran").exists()


def test_text_from_a_file_cannot_control_the_terminal(refusal, project):
    (project.folder / "sums.jsonl").write_text(json.dumps({"\x1b[2J[red]": 1, "b": 2}))
    assert "\\x1b[2j[red]" in refusal("training.epochs=1")


def test_help_imports_nothing_heavy():
    script = "import sys, draftmill.cli; draftmill.cli.build_parser().format_help(); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "argparse" in modules
    assert not modules & {"torch", "transformers", "prefect", "polars", "pyarrow", "numpy"}
