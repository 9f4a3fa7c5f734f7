"""Nobody else gets in, and users' text and secrets stay in the store."""

import json
import os
import shlex
import stat
import subprocess
from pathlib import Path

import httpx
import pytest

from draftmill.engines.registry import SGLANG
from draftmill.errors import RecipeError
from draftmill.recipe import LaunchSettings
from draftmill.recipe.loading import launch_with
from tests.sglang.support import PYTHON
from tests.support.models import target_of
from tests.support.project import write_jsonl

MARKER = "zebraquartz"


def files_under(*folders):
    return [path for folder in folders for path in (folder, *folder.rglob("*")) if not path.is_symlink()]


def test_the_embedded_server_needs_its_password_and_refuses_other_sites(prefect_url):
    own = prefect_url.removesuffix("/api")
    password = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))

    def status(auth, **headers):
        return httpx.post(f"{prefect_url}/flow_runs/count", auth=auth, headers=headers, trust_env=False).status_code

    assert (status(None), status(("draftmill", "guess")), status(password), status(password, origin=own)) == (
        401,
        401,
        200,
        200,
    )
    assert status(password, host="localhost:8080", origin="http://localhost:8080") == 200
    for headers in (
        {"origin": "http://example.com"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "example.com"},
    ):
        assert status(password, **headers) == 403


@pytest.mark.sglang
def test_a_marker_stays_in_the_store_and_all_that_is_made_is_closed_to_others(project, command):
    def conversation(question, answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    rows = [conversation(f"{MARKER} asks about {i * 37}", f"{MARKER} hears {i} things") for i in range(40)]
    rows.append({"messages": [{"role": f"{MARKER} x", "content": "?"}]})
    source = write_jsonl(project.folder / "logs.jsonl", rows)
    source.write_text(f'{{"prompt": {MARKER}}}\n{source.read_text()}')
    home, cache, spool = (project.folder / name for name in ("home", "cache", "spool"))
    # SGLang logs both values, and sends no traces unless it is asked to.
    launch = {
        "python": str(PYTHON),
        "args": f"--otlp-traces-endpoint http://{MARKER}@127.0.0.1 --served-model-name ${{NAME}}",
    }
    keys = [
        f"datasets=[{{name: logs, source: {source}, answers: import}}]",
        f"engine={json.dumps({'kind': 'sglang', 'spool': str(spool), 'launch': launch})}",
        "evaluation={served_samples: 0, sweep_samples: 0}",
    ]
    settings = [word for key in keys for word in ("--set", key)]
    environment = {"PREFECT_HOME": str(home), "XDG_CACHE_HOME": str(cache), "NAME": f"{MARKER}-model"}
    process = project.start("--json", *settings, env=environment, umask=0o002)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    published = project.folder / "published"
    assert command("publish", project.recipe_file, published, *settings)[0] == 0

    result = json.loads(output)
    assert MARKER not in output + errors
    assert '--otlp-traces-endpoint "${SGLANG_ARG_OTLP_TRACES_ENDPOINT}"' in result["serve_command"]
    assert MARKER in Path(result["report"]).read_text()
    everything = files_under(home, cache, published)
    assert {"prefect.db", "model.safetensors"} <= {path.name for path in everything}
    assert [path for path in everything if path.is_file() and MARKER.encode() in path.read_bytes()] == []

    made = [home, *files_under(project.store, cache / "draftmill", spool, published)]
    assert [path for path in made if path.stat().st_mode & stat.S_IRWXO] == []
    assert all(path.stat().st_mode & stat.S_IWGRP for path in files_under(project.store))


@pytest.mark.parametrize(
    "args",
    [
        f"--ssl-keyfile-password {MARKER}",
        f"--ssl-keyfile-pass={MARKER}",
        f"--watermark-key {MARKER}",
        f"""--hicache-storage-backend-extra-config '{{"a": "{MARKER}"}}'""",
        f"--otlp-traces-endpoint https://user:{MARKER}@collector",
        f"""--some-new-flag '{{"api_key": "{MARKER}"}}'""",
    ],
)
def test_a_secret_flag_is_a_variable_everywhere_but_at_the_launch(project, tiny_model, args):
    recipe = project.recipe(f"engine={json.dumps({'kind': 'sglang', 'launch': {'args': args}})}")
    launch = launch_with(recipe, ["tp=2"])
    printed = SGLANG.command(target_of(tiny_model), None, launch)
    assert MARKER not in recipe.model_dump_json() + repr(recipe) + printed
    ((variable, value),) = launch.secrets.items()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {printed}"], env={variable: value}, text=True)
    assert words.splitlines()[-1] == value == shlex.split(args.replace("=", " "))[-1]


def test_ordinary_flags_stay_as_they_are():
    args = "--max-total-tokens 9 --tokenizer-mode slow --ssl-keyfile /k --speculative-token-map m --context-length=5"
    assert LaunchSettings(args=args).args == tuple(args.split())


@pytest.mark.parametrize("flag", ["--api-k", "--api_key", "--admin-api=x", "--hos", "--speculative-algo"])
def test_a_flag_that_draftmill_sets_is_refused_in_any_spelling(project, flag):
    with pytest.raises(RecipeError, match="leave out"):
        project.recipe(f"engine={{kind: sglang, launch: {{args: '{flag} x'}}}}")


def test_a_file_that_fails_the_run_is_quoted_only_by_the_prompts_command(project, command):
    (source := project.folder / "table.csv").write_text(f"{MARKER} wrote this,1\nand this,2\n")
    code, _, errors = command("run", project.recipe_file, "--set", f"datasets.sums.source={source}")
    assert (code, "no header names a column" in errors, MARKER in errors) == (2, True, False)
    assert MARKER in command("prompts", source)[2]
