"""The manual against the product."""

import os
import re
import runpy
import socket
import subprocess
from pathlib import Path

import pytest

from draftmill.recipe import Recipe

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def test_the_recipe_reference_is_what_the_schema_gives_and_has_every_key():
    generator = runpy.run_path(str(DOCS / "recipe_reference.py"))
    page = generator["PAGE"].read_text()
    assert page == generator["render"](), "run `make docs`"
    sections = Recipe.model_json_schema()["$defs"].values()
    assert [key for each in sections for key in each["properties"] if not re.search(rf"[`.]{key}[`.]", page)] == []


def test_the_command_reference_is_what_the_parser_gives_and_has_every_flag():
    generator = runpy.run_path(str(DOCS / "command_reference.py"))
    page = generator["PAGE"].read_text()
    assert page == generator["render"](), "run `make docs`"
    for name, command in generator["commands"]().items():
        flags = set(re.findall(r"\[(--[\w-]+)", command.format_usage())) - {"--set", "--json"}
        section = page.split(f"### `draftmill {name} ")[1].split("\n#")[0]
        assert [flag for flag in flags if f"`{flag}" not in section] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *DOCS.rglob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for top in ("src", "tasks") for file in (ROOT / top).rglob("*.py"))
    quoted = re.findall(r"^\| `(.+?)` \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 10
    assert [words for words in quoted if words not in source] == []


@pytest.mark.sglang
def test_the_tutorials_commands_lead_to_a_served_drafter(tmp_path):
    socket.create_server(("127.0.0.1", 30000)).close()  # The tutorial's port must not be someone else's.
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".venv", ".venv-sglang", "recipes", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    commands = "".join(re.findall(r"```bash\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL))
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{commands}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Loading PyTorch and transformers") == 1
    assert all(words in done.stdout for words in ("held-out prompts", "Published drafter"))
    reply = {key: int(count) for key, count in re.findall(r'"(spec_verify_ct|completion_tokens)":(\d+)', done.stdout)}
    print(done.stdout)
    assert reply["spec_verify_ct"] < reply["completion_tokens"] - 1
