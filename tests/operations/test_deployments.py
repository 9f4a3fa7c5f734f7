"""The three ways to start a run, on work pools, with the store on S3."""

import json
import logging
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.client.schemas.schedules import RRuleSchedule

from draftmill.store.files import Files
from draftmill.tasks.progress import STOPPED
from tests.operations.support import PASSWORD, ended, eventually, prefect_ui
from tests.sglang.support import PYTHON
from tests.support.project import write_jsonl
from tests.test_supervisor import is_running

pytestmark = pytest.mark.operations


@pytest.fixture(autouse=True)
def no_run_is_left(cluster):
    """A run that a failed test left would hold the GPU slot against the next."""
    yield
    for run in cluster.client.read_flow_runs():
        for process in processes_of(run)[:1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def deployment(cluster, flow):
    return cluster.client.read_deployment_by_name(f"{flow}/draftmill")


def runs_of(cluster, flow, store):
    runs = cluster.client.read_flow_runs(
        flow_run_filter=FlowRunFilter(deployment_id={"any_": [deployment(cluster, flow).id]})
    )
    return [run for run in runs if store in json.dumps(run.parameters)]


def start(cluster, flow, project, store, **parameters):
    parameters = {"recipe": str(project.recipe_file), "store": store, **parameters}
    return cluster.client.create_flow_run_from_deployment(deployment(cluster, flow).id, parameters=parameters)


def completed(cluster, run):
    run = ended(cluster.client, run.id)
    assert run.state.is_completed(), run.state.message
    return run


def task_states(cluster, run):
    def settled():
        tasks = cluster.client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
        states = {task.name: task.state_name for task in tasks}
        return states if "report" in states and all(task.state and task.state.is_final() for task in tasks) else None

    return eventually(settled)


def test_from_the_form_then_the_command_line_then_a_schedule(cluster, project, bucket):
    assert httpx.post(f"{cluster.address}/api/flows/filter", trust_env=False).status_code == 401
    with prefect_ui(cluster) as page:
        page.goto(f"{cluster.address}/v2/deployments/deployment/{deployment(cluster, 'build').id}/run")
        page.get_by_role("textbox", name="recipe", exact=True).fill(str(project.recipe_file))
        page.get_by_role("textbox", name="store").fill(bucket)
        page.get_by_role("button", name="Submit").click()
        (run,) = eventually(lambda: runs_of(cluster, "build", bucket))
        page.goto("about:blank")
        completed(cluster, run)
        page.goto(f"{cluster.address}/v2/runs/flow-run/{run.id}")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_role("link", name="draftmill-result-recipe").click()
        cards = {
            name: page.get_by_role("link", name=title).evaluate("link => link.href")
            for name, title in (("samples", "From source to training"), ("acceptance", "Held-out acceptance"))
        }
        page.goto(cards["samples"])
        page.get_by_role("cell", name="stories").wait_for()
        page.goto(cards["acceptance"])
        page.wait_for_function(
            "[...document.images].some(i => i.src.startsWith('data:image/svg') && i.naturalWidth > 500)"
        )

    command = [
        "prefect",
        "deployment",
        "run",
        "build/draftmill",
        "-p",
        f"recipe={project.recipe_file}",
        "-p",
        f"store={bucket}",
    ]
    subprocess.run([*command, "-p", "epochs=1"], env=cluster.env, check=True, capture_output=True)
    (second,) = [other for other in runs_of(cluster, "build", bucket) if other.id != run.id]
    states = task_states(cluster, completed(cluster, second))
    assert (states["generate sums"], states["validate stories"], states["train"]) == ("Cached", "Cached", "Completed")

    # Twice, a second apart, so that the second must queue.
    project.write_prompts("sums", 30)
    nightly = deployment(cluster, "re-extract")
    parameters = {"parameters": {"recipe": str(project.recipe_file), "store": bucket}}
    cluster.client.request("PATCH", "/deployments/{id}", path_params={"id": nightly.id}, json=parameters)
    now = datetime.now(UTC)
    rule = RRuleSchedule(rrule=f"DTSTART:{now + timedelta(seconds=3):%Y%m%dT%H%M%SZ}\nRRULE:FREQ=SECONDLY;COUNT=2")
    cluster.client.create_deployment_schedules(nightly.id, [(rule, True)])
    # The scheduler's own loop skips times that have passed, and on a busy machine it can come too late.
    since = {"start_time": now.isoformat()}
    cluster.client.request("POST", "/deployments/{id}/schedule", path_params={"id": nightly.id}, json=since)
    eventually(lambda: len(runs_of(cluster, "re-extract", bucket)) == 2)
    earlier, later = sorted(
        (completed(cluster, run) for run in runs_of(cluster, "re-extract", bucket)), key=lambda run: run.start_time
    )
    assert (earlier.auto_scheduled, earlier.end_time <= later.start_time) == (True, True)
    assert [task_states(cluster, run)["extract sums"] for run in (earlier, later)] == ["Completed", "Cached"]
    files = Files(bucket)
    pointer = json.loads(files.read("latest/recipe.json"))
    assert (
        json.loads(files.read(f"{pointer['data']['datasets']['sums']['validate']}/manifest.json"))["stats"]["samples"]
        == 30
    )

    logs = cluster.client.read_logs()
    seen = [
        *(log.message for log in logs),
        *(files.read(path).decode() for path in files.sizes("") if path.endswith(".json")),
    ]
    assert any("Loading" in text for text in seen)
    assert not any(secret in text for text in seen for secret in ("dummysecret", PASSWORD))


def test_two_workers_share_a_build_and_a_failed_dataset_lets_the_other_commit(cluster, project, bucket):
    write_jsonl(project.folder / "stories.jsonl", ["fine", "refuse me"])
    failed = ended(cluster.client, start(cluster, "build", project, bucket, on_workers=True).id)
    assert re.search(r"dataset stories: .*1 of 2 rows can't be used", failed.state.message)
    parts = {run.name: run for run in runs_of(cluster, "build-dataset", bucket)}
    assert {name: run.state.name for name, run in parts.items()} == {"sums": "Completed", "stories": "Failed"}
    logs = [(cluster.folder / f"{host}.log").read_text() for host in "ab"]
    # Both may ask for one run, and the one that the server refuses logs its id too.
    taken = [re.findall(r"Flow run '(\w+)' submitted to infrastructure", log) for log in logs]
    assert sorted(taken) == [["stories"], ["sums"]]
    assert Files(bucket).read("latest/recipe.json") is None

    project.write_prompts("stories", 16)
    states = task_states(cluster, completed(cluster, start(cluster, "build", project, bucket, on_workers=True)))
    expected = {
        "dispatch sums": "Cached",
        "dispatch stories": "Completed",
        "extract stories": "Cached",
        "train": "Completed",
    }
    assert expected.items() <= states.items()


def test_workers_extract_nothing_before_the_budget_has_been_checked_for_all(cluster, project, bucket):
    run = start(cluster, "build", project, bucket, on_workers=True, overrides=["extraction.budget_gb=0.00065"])
    assert "budget_gb allows" in ended(cluster.client, run.id).state.message
    assert [part.state.name for part in runs_of(cluster, "build-dataset", bucket)] == ["Completed"] * 2
    assert Files(bucket).children("extract") == []


def processes_of(run):
    """Among those that these tests started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get("PREFECT__FLOW_RUN_ID") == str(run.id):
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


@pytest.mark.parametrize("how", ["cancelled while SGLang generates", "killed while it trains"])
def test_no_process_outlives_a_run_and_its_gpu_slot_is_freed(cluster, project, bucket, how):
    def slots_taken():
        return cluster.client.read_global_concurrency_limit_by_name("draftmill-gpu-main").active_slots

    cancelled = how.startswith("cancelled")
    project.write_prompts("sums", 5000 if cancelled else 24)
    launch = f"engine={{kind: sglang, concurrency: 8, launch: {{python: {PYTHON}}}}}"
    run = start(cluster, "build", project, bucket, epochs=1000, overrides=[launch] if cancelled else [])
    sign = ("generate", ".parquet") if cancelled else ("train", ".pt")
    eventually(lambda: any(file.endswith(sign[1]) for file in Files(bucket).sizes(sign[0])), 300)
    family = processes_of(run)
    assert slots_taken() == 1
    assert any("serve_cpu.py" in " ".join(process.cmdline()) for process in family) == cancelled

    if cancelled:
        with prefect_ui(cluster) as page:
            page.goto(f"{cluster.address}/v2/runs/flow-run/{run.id}")
            page.get_by_role("button", name="Open menu").first.click()
            page.get_by_role("menuitem", name="Cancel").click()
            page.get_by_role("button", name="Cancel Flow Run").click()
            eventually(lambda: not cluster.client.read_flow_run(run.id).state.is_running())
    else:
        family[0].kill()
    assert ended(cluster.client, run.id).state.name == ("Cancelled" if cancelled else "Crashed")
    eventually(lambda: not any(map(is_running, family)), 90)
    eventually(lambda: slots_taken() == 0, 60)  # Well within the lease.
    if cancelled:
        tasks = cluster.client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
        assert {task.state_name for task in tasks}.isdisjoint({"Failed", "Crashed"})
        logs = cluster.client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}, level={"ge_": logging.ERROR}))
        assert [log.message for log in logs] == []
        messages = [log.message for log in cluster.client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}))]
        assert STOPPED in messages
        assert not any("Finished in state Running" in message for message in messages)
