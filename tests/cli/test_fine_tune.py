"""The guide "Your fine-tune and its logs", command by command, and the same from Python."""

import gzip
import json
import logging
import re
import shlex
from pathlib import Path

import pytest
import yaml

import draftmill
from draftmill.errors import BelowRequirementError
from draftmill.samples.tables import PROMPTS
from draftmill.store.tables import read_rows
from tests.support.adapters import save_adapter
from tests.support.project import write_jsonl

pytestmark = pytest.mark.usefixtures("prefect_url")

GUIDE = (Path(__file__).parents[2] / "docs/guides/fine-tune.md").read_text()


def call(number, model="support"):
    answer = {"role": "assistant", "content": f"{number} 1 2 3"}
    return {
        "request": {"model": model, "messages": [{"role": "user", "content": f"What is the sum of {number}?"}]},
        "response": {"choices": [{"message": answer, "finish_reason": "stop"}]},
    }


def write_day(folder, day):
    rows = [*(call(100 * day + n) for n in range(12)), call(day, "other"), call(0) | {"status": 502}]
    (folder / f"day-{day}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))


def stage_of(result, name):
    return next(stage for stage in result["stages"] if stage["stage"] == name)


def test_the_guide_leads_from_logs_to_a_nightly_refresh(tmp_path, tiny_model, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_adapter(tmp_path / "my-adapter", tiny_model)
    (logs := tmp_path / "logs").mkdir()
    for day in (1, 2):
        write_day(logs, day)
    small = "training: {epochs: 2, held_out: 0.2}\nevaluation: {live_samples: 0, sweep_samples: 0}\ndrafters: eagle3\n"
    recipe = re.search(r"```yaml\n(.*?)```", GUIDE, re.S)[1].replace("tau: 1.1", "tau: 1")
    (tmp_path / "recipe.yaml").write_text(recipe + small)
    look, build, follow, refresh = (shlex.split(line)[1:] for line in re.findall(r"```bash\n(.*?)\n```", GUIDE, re.S))

    def done(arguments):
        code, output, errors = command(*arguments, "--json")
        assert code == 0, errors
        return json.loads(output), errors

    shown = command(*look)[1]
    assert all(
        words in shown for words in ("Rows read as a request under `request`: 26", "24 kept + 4 set aside (4 filtered)")
    )
    built, errors = done(build)
    merged = re.search(r"--model-path (\S+/merged/my-adapter-\w+)", built["serve_command"])[1]
    assert f"The merged model will be in {merged}" in errors

    (logs / "day-1.jsonl.gz").unlink()
    write_day(logs, 3)
    followed, errors = done(follow)
    assert "12 stored prompts are of files that its source no longer has, and are kept" in errors
    assert stage_of(followed, "extract")["rows"] == 36

    save_adapter(tmp_path / "my-adapter", tiny_model, seed=1)
    refreshed, errors = done(refresh)
    assert "trains on from drafter" in errors
    assert stage_of(refreshed, "generate")["path"] == stage_of(followed, "generate")["path"]
    assert stage_of(refreshed, "extract")["path"] != stage_of(followed, "extract")["path"]
    assert merged not in refreshed["serve_command"]
    assert done(["validate", "recipe.yaml"])[0]["datasets"]["logs"]["samples"] == 36


def test_following_keeps_the_rows_of_rotated_files_but_not_rows_that_were_deleted(project, caplog, monkeypatch):
    from prefect import flow

    from draftmill.flows.pipeline import Scope, run_pipeline

    (logs := project.folder / "logs").mkdir()
    recipe = project.recipe(f"datasets=[{{name: logs, source: {logs}, answers: import}}]")

    def stored(*, follows=True):
        result = flow(lambda: run_pipeline(recipe, Scope(until="validate", keeps_rotated_rows=follows)))()
        rows = list(read_rows(draftmill.Store(recipe.store).open(result.stages[0].path), None, PROMPTS))
        assert len({row["sample_id"] for row in rows}) == len(rows)
        return sorted(int(re.search(r"of (\d+)", row["messages"])[1]) for row in rows), result.stages[2].new

    write_jsonl(logs / "app.jsonl", map(call, [1, 2, 3, 4]))
    assert stored() == ([1, 2, 3, 4], 4)
    write_jsonl(logs / "app.jsonl", map(call, [1, 2, 3]))
    assert stored() == ([1, 2, 3], 0)
    another_answer = call(1) | {"response": call(9)["response"]}
    write_jsonl(logs / "app.jsonl", [call(5), another_answer])
    assert stored() == ([1, 1, 2, 3, 5], 2)
    (logs / "app.jsonl").unlink()
    monkeypatch.setattr(logging.getLogger("draftmill.stages.tokenize"), "handlers", [caplog.handler])
    assert stored()[0] == [1, 1, 2, 3, 5]
    assert "Its 5 stored prompts are kept" in caplog.text
    write_jsonl(logs / "app.jsonl", map(call, [6, 7]))
    assert stored() == ([1, 1, 2, 3, 5, 6, 7], 2)
    assert stored(follows=False)[0] == [6, 7]


def test_following_keeps_the_sources_answers_of_rotated_files(project):
    from prefect import flow

    from draftmill.flows.pipeline import Scope, run_pipeline

    log = project.folder / "app.jsonl"
    recipe = project.recipe(f"datasets=[{{name: logs, source: {log}, answers: generate, regenerate: 0}}]")

    def texts(numbers):
        write_jsonl(log, map(call, numbers))
        result = flow(lambda: run_pipeline(recipe, Scope(until="validate", keeps_rotated_rows=True)))()
        rows = read_rows(draftmill.Store(recipe.store).open(result.stages[1].path))
        found = {row["sample_id"]: row["output_ids"].tolist() for row in rows if row["revision"] == "source"}
        assert len(found) == result.stages[1].source_texts
        return found

    before, after = texts(range(20)), texts(range(20, 40))
    assert 0 < len(before) < len(after)
    assert before.items() <= after.items()


def test_refresh_keeps_the_answers_that_the_earlier_weights_generated(finished, tiny_model):
    save_adapter(finished.folder / "tuned", tiny_model)
    result = draftmill.refresh(finished.recipe(f"target.model={finished.folder / 'tuned'}"))
    assert [stage.cached for stage in result.stages if stage.stage == "generate"] == [True, True]
    assert result.evaluation["eagle3"]["initial"]["tau"] >= 1
    assert (result.no_better, result.drafter != finished.result.drafter) == ([], True)


def test_the_api_offers_what_the_commands_do(finished, command):
    file = finished.recipe_file
    keys = yaml.safe_load(file.read_text()) | {"name": "recipe", "store": finished.store}
    keys["datasets"] = [each | {"source": finished.folder / each["source"]} for each in keys["datasets"]]
    recipe = draftmill.load_recipe(keys)
    assert recipe.model_dump() == finished.recipe().model_dump()

    assert draftmill.gc(recipe) == json.loads(command("gc", file, "--json")[1])
    (row,) = draftmill.runs(recipe)
    assert json.loads(json.dumps([row])) == json.loads(command("runs", file, "--json")[1])
    assert draftmill.pin(recipe, "latest") == {"id": row["id"], "pinned": True}
    assert draftmill.runs(recipe)[0]["pinned"]
    assert draftmill.unpin(recipe, row["id"][:8])["pinned"] is False
    assert draftmill.promote(recipe, row["id"]) == {"id": row["id"], "drafter": "eagle3"}
    assert Path(draftmill.publish(recipe, finished.folder / "out")["uri"], "model.safetensors").is_file()
    assert draftmill.doctor(recipe)["ok"]
    other = draftmill.run(draftmill.load_recipe(keys, ["training.epochs=1"]), "train").stages[-1]
    assert draftmill.compare(recipe, ["latest", Path(other.path).name])["shared_samples"] > 0
    with pytest.raises(draftmill.DraftmillError, match="holds only text"):
        draftmill.load_recipe(keys | {"name": object()})


def test_a_job_fails_below_its_requirement_and_says_so_in_json(finished, command):
    code, output, _ = command("follow", finished.recipe_file, "--set", "require.tau=9", "--json")
    error = json.loads(output)["error"]
    assert (code, error["type"], error["exit_code"]) == (1, "BelowRequirementError", 1)
    assert error["message"].endswith(f"τ is {finished.result.acceptance['eagle3']:.3f}")
    with pytest.raises(BelowRequirementError, match="no server has measured a speed"):
        draftmill.run(finished.recipe("require={tau: 1, speed_up: 1.1}", "evaluation={draft_cost: 0, verify_cost: 0}"))


@pytest.mark.parametrize(
    ("arguments", "kind", "code"),
    [
        (["run", "absent.yaml"], "RecipeError", 2),
        (["run"], "UsageError", 2),
        (["prompts", "absent.jsonl"], "NothingToReadError", 1),
    ],
)
def test_under_json_any_failure_is_json(command, arguments, kind, code):
    exit_code, output, errors = command(*arguments, "--json")
    error = json.loads(output)["error"]
    assert (exit_code, error["type"], error["exit_code"]) == (code, kind, code)
    assert error["message"] in errors
