"""Input past a limit gets one line, at once."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from draftmill.cli.text import printable, printable_command
from draftmill.errors import DataError, RecipeError
from draftmill.prompts.drawing import draw_rows
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import load_dataset_settings

ALIASES = "{" + ", ".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(12)) + "}"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.epochs=1000000000", "training.epochs: input should be less than or equal to 10000"),
        ("extraction.shard_mb=1e308", "extraction.shard_mb: input should be at most"),
        ("engine.timeout_minutes=1e308", "engine.timeout_minutes: input should be at most"),
        (f"datasets.sums.limit={10**22}", "datasets.sums.limit: input should be at most"),
        ("datasets=[{name: a, source: sums.jsonl, weight: 1e-9}]", "datasets: every weight is below"),
        (f"engine.launch.python={ALIASES}", "engine.launch.python: it has more than 200,000 values"),
        ("engine.launch.python=&loop [*loop]", "engine.launch.python: it has more than 200,000 values"),
    ],
    ids=lambda text: text[:24],
)
def test_a_value_past_its_limit(project, override, words):
    with pytest.raises(RecipeError, match=f"^{words}"):
        project.recipe(override)


def test_a_recipe_whose_aliases_never_end(project, command):
    recipe = yaml.safe_load(project.recipe_file.read_text())
    project.recipe_file.write_text(f"{yaml.safe_dump(recipe)}engine: {{launch: {{python: {ALIASES}}}}}")
    code, _, errors = command("plan", project.recipe_file)
    assert (code, errors.count("\n"), "aliases written out" in errors) == (2, 1, True)


def test_a_file_name_that_is_not_utf8(project, command):
    (folder := project.folder / "prompts").mkdir()
    (project.folder / "sums.jsonl").rename(folder / os.fsdecode(b"caf\xe9.jsonl"))
    code, _, errors = command("run", project.recipe_file, "--set", f"datasets.sums.source={folder}")
    assert (code, errors.count("\n"), "caf\\xe9.jsonl is not UTF-8; rename" in errors) == (2, 1, True)


def test_a_full_temporary_folder_under_shuffle(project, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    dataset = load_dataset_settings(str(project.folder / "sums.jsonl"), ["limit=4", "shuffle=true"])
    with pytest.raises(DataError, match=r"No space left on device; .*TMPDIR"):
        list(draw_rows(resolve_source(dataset), dataset))


@pytest.mark.parametrize("path", ["/a\u3000b", "/it's\u00a0here", "/a\u200cb\x1b[2J\nc", os.fsdecode(b"/caf\xe9")])
def test_a_printed_command_gives_the_shell_the_real_path(path):
    shown = printable(printable_command(shlex.join(["printf", "%s", path])))
    assert "\x1b" not in shown
    assert subprocess.check_output(["bash", "-c", shown]) == os.fsencode(path)
