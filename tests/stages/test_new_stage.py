"""Adds a stage to a copy of the package, by the steps and with the code of docs/extending.md."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# One process runs all the commands, since each start would import torch and Prefect again.
COMMANDS = """
import contextlib, io, json, pathlib, sys
from draftmill.cli import main

for arguments in json.loads(sys.argv[1]):
    if arguments[0] == "validate":
        for manifest in pathlib.Path(arguments[1]).parent.glob("store/lengths/stories/*/manifest.json"):
            manifest.write_text("{")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*arguments, "--json"]) == (arguments[0] == "validate"), arguments
    print(json.dumps(json.loads(output.getvalue())))
"""


def replace_once(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


@pytest.fixture
def site(tmp_path):
    package = shutil.copytree(ROOT / "src/draftmill", tmp_path / "site/draftmill")
    for name in ("flows", "tasks", "recipes"):
        shutil.copytree(ROOT / name, package / name)
    steps = (ROOT / "docs/extending.md").read_text().split("## A stage")[1]
    (package / "stages/lengths.py").write_text(textwrap.dedent(re.search(r"```python\n(.*?)   ```", steps, re.S)[1]))
    replace_once(package / "stage_names.py", '"generate", "ngram"', '"generate", "lengths", "ngram"')
    replace_once(package / "stage_names.py", '"generate", "extract"', '"generate", "lengths", "extract"')
    replace_once(package / "stages/graph.py", "generate, ngram", "generate, lengths, ngram")
    replace_once(package / "stages/graph.py", "generate.STAGE,", "generate.STAGE, lengths.STAGE,")
    return package.parent


def test_every_command_includes_a_stage_that_was_added_by_the_manual(finished, site, prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    recipe = str(finished.recipe_file)
    other_answers = ["--set", "generation.max_new_tokens=4"]
    commands = [
        ["plan", recipe],
        ["run", recipe],
        ["run", recipe, "--until", "lengths", *other_answers],
        ["gc", recipe],
        ["validate", recipe],
    ]
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, json.dumps(commands)], cwd=site, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    planned, ran, stopped, garbage, validated = map(json.loads, done.stdout.splitlines())

    for result in (planned, ran):
        new = [(stage["stage"], stage["dataset"]) for stage in result["stages"] if not stage["cached"]]
        assert new == [("lengths", "sums"), ("lengths", "stories")]
    added = [stage for stage in ran["stages"] if stage["stage"] == "lengths"]
    assert json.loads(Path(added[0]["uri"], "manifest.json").read_text())["stats"] == {"longest": 16}
    assert "lengths" in Path(ran["report"]).read_text()
    assert added[1]["path"] in json.dumps(validated["faults"])
    assert [stage["stage"] for stage in stopped["stages"]] == ["tokenize", "generate", "lengths"] * 2
    assert not {stage["uri"] for stage in added} & {each["uri"] for each in garbage["artifacts"]}
