import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urljoin

import httpx
import psutil
import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import LogFilter
from prefect.states import Running

from tests.operations.support import browser_page, ended, eventually
from tests.support.tools import free_ports
from tests.test_supervisor import is_running

pytestmark = pytest.mark.operations

DRAFTMILL = Path(sys.executable).with_name("draftmill")
# A terminal sends Ctrl-C to the whole group, and a shell's background job starts with SIGINT ignored.
_AS_IN_A_TERMINAL = {
    "stdout": subprocess.PIPE,
    "start_new_session": True,
    "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
}


@contextmanager
def serving(project, page, *options, ctrl_c=False):
    """Logs the browser in, as the command says to. Yields the server's address, its client and its processes."""
    (port,) = free_ports(1)
    command = [DRAFTMILL, "serve", project.recipe_file, f"--port={port}", *options]
    env = os.environ | {"PREFECT_HOME": str(project.folder / "home"), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    address, family = f"http://127.0.0.1:{port}", []
    with subprocess.Popen(command, cwd=project.folder, env=env, text=True, **_AS_IN_A_TERMINAL) as server:
        try:
            assert address in server.stdout.readline()
            family = psutil.Process(server.pid).children(recursive=True)
            password = subprocess.check_output(server.stdout.readline(), shell=True, text=True).strip()
            with SyncPrefectClient(f"{address}/api", auth_string=password) as client:
                page.goto(address)
                with suppress(PlaywrightTimeoutError):  # The browser remembers it after a restart.
                    page.locator("input[type=password]").fill(password, timeout=15_000)
                    page.keyboard.press("Enter")
                page.get_by_role("link", name="Deployments").first.wait_for()
                yield address, client, family
        finally:
            os.killpg(server.pid, signal.SIGINT) if ctrl_c else server.send_signal(signal.SIGTERM)
    eventually(lambda: not any(map(is_running, family)), 60)


def deployment(client, flow):
    return client.read_deployment_by_name(f"{flow}/draftmill")


def run_of(client, flow, **parameters):
    return ended(client, client.create_flow_run_from_deployment(deployment(client, flow).id, parameters=parameters).id)


def logs_of(client, run):
    def complete():
        logs = client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}))
        return logs if any(log.message.startswith("Finished in") and not log.task_run_id for log in logs) else None

    return eventually(complete)


def adds_a_schedule(page, address):
    """On a busy machine, a click on Save has been seen to add none. So this tells whether the server took it."""
    page.goto(address)
    page.get_by_role("button", name="Schedule", exact=True).click()
    try:
        with page.expect_request(
            lambda sent: sent.method == "POST" and sent.url.endswith("/schedules"), timeout=30_000
        ) as save:
            page.get_by_role("button", name="Save").click()
    except PlaywrightTimeoutError:
        return False
    return save.value.response().ok


def test_one_command_brings_up_the_ui_and_a_schedule_made_there_survives_a_restart(project):
    with browser_page() as page:
        with serving(project, page, "--cron=0 3 29 2 *", ctrl_c=True) as (address, client, family):
            listening = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
            assert (listening, len(client.read_deployments())) == (["127.0.0.1"], 7)
            second = [DRAFTMILL, "serve", "demo", f"--port={free_ports(1)[0]}"]
            same_home = os.environ | {"PREFECT_HOME": str(project.folder / "home")}
            refused = subprocess.run(second, env=same_home, capture_output=True, text=True, timeout=200, check=False)
            assert (refused.returncode, "another `draftmill serve` is using" in refused.stderr) == (1, True)
            nightly = deployment(client, "re-extract")
            assert [each.schedule.cron for each in nightly.schedules] == ["0 3 29 2 *"]

            eventually(lambda: adds_a_schedule(page, f"{address}/v2/deployments/deployment/{nightly.id}"))
            assert len(deployment(client, "re-extract").schedules) == 2
            saved = {"recipe": "demo", "retrain": True}
            client.update_deployment(nightly.id, DeploymentUpdate(parameters=saved))
            project.write_prompts("sums", 5000)
            interrupted = client.create_flow_run_from_deployment(deployment(client, "build").id)
            # No process reports this one's end, as when Prefect kills a run too soon.
            silent = client.create_flow_run_from_deployment(deployment(client, "train").id, state=Running())
            eventually(lambda: any(project.store.glob("generate/sums/*/*.parquet")))

        with serving(project, page) as (address, client, _):
            messages = [log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [interrupted.id]}))]
            assert client.read_flow_run(interrupted.id).state.is_final(), messages
            assert "running it again resumes" in client.read_flow_run(silent.id).state.message
            assert [text for text in messages if "Traceback" in text or "state Running" in text] == []
            (kept,) = deployment(client, "re-extract").schedules
            assert deployment(client, "re-extract").parameters == saved
            assert deployment(client, "build").parameters == {"recipe": str(project.recipe_file)}
            assert (kept.active, deployment(client, "re-extract").paused) == (True, False)
            page.goto(f"{address}/v2/deployments/deployment/{nightly.id}")
            page.get_by_text("Every 1 hour").first.wait_for()


def test_a_runs_page_has_one_line_for_a_mistake_and_counts_and_the_result_for_a_build(finished):
    with browser_page() as page, serving(finished, page) as (address, client, _):
        mistaken = run_of(client, "build", overrides=["training.epoch=3"])
        logs = logs_of(client, mistaken)
        assert mistaken.state.name == "Failed"
        assert ["training.epoch" in log.message for log in logs if log.level >= logging.ERROR] == [True]
        page.goto(f"{address}/v2/runs/flow-run/{mistaken.id}")
        page.get_by_text("Finished in state Failed").wait_for()
        assert "Traceback" not in page.inner_text("body")

        page.goto("about:blank")  # A run's page draws its graph without a pause.
        finished.write_prompts("sums", 31)
        run = run_of(client, "build", epochs=3, overrides=["training.epochs=1"])
        messages = [log.message for log in logs_of(client, run) if not log.task_run_id]
        assert any("training.epochs=3" in text and "the override wins" in text for text in messages)
        last = max(index for index, text in enumerate(messages) if text.startswith("Finished in"))
        labels = [text.partition(":")[0] for text in messages[last - 5 : last]]
        assert labels == ["Acceptance length", "Recommendation", "Drafter", "Serve", "Report"]
        page.goto(f"{address}/v2/runs/flow-run/{run.id}")
        page.get_by_role("tab", name="Artifacts").click()
        card = page.get_by_role("link", name="draftmill-result-recipe")
        card.wait_for()
        assert page.locator("a[href*='/artifacts/artifact/'], a[href*='/artifacts/key/']").count() == 1
        page.get_by_text(re.compile(r"τ: EAGLE-3 \d")).first.wait_for()
        card.click()
        page.get_by_text("generate sums: 7 new, 24 reused").first.wait_for()
        table = page.get_by_role("link", name="From source to training").get_attribute("href")
        report = page.get_by_role("link", name="The whole report").evaluate("link => link.href")
        # The run's graph shows the card at the run's own address.
        page.goto(urljoin(f"{address}/v2/runs/flow-run/{run.id}", table))
        page.get_by_role("cell", name="stories").wait_for()
        assert httpx.get(report, auth=("draftmill", "wrong"), trust_env=False).status_code == 401
        password = (finished.folder / "home" / "draftmill-password").read_text().strip()
        page.goto(report.replace("://", f"://{password}@"))
        page.get_by_text("Is the data sound?").wait_for()
        page.goto(f"{address}/v2/artifacts/key/draftmill-result-recipe")
        page.get_by_text(re.compile(r"τ: EAGLE-3 \d.*training\.epochs=1")).first.wait_for()

        for rows, keys, words in (
            (38, {}, r"The new drafter was taken: .*\d\.\d\d.* \w{8} stands"),
            (
                45,
                {"only_if_better": True, "learning_rate": 1e-9},
                r"No new drafter was taken: .*\d\.\d\d.* \w{8} stands",
            ),
        ):
            finished.write_prompts("sums", rows)
            run = run_of(client, "follow", **keys)
            page.goto(f"{address}/v2/runs/flow-run/{run.id}")
            page.get_by_role("tab", name="Artifacts").click()
            card.wait_for()
            assert page.locator("a[href*='/artifacts/artifact/'], a[href*='/artifacts/key/']").count() == 1
            card.click()
            page.get_by_text(re.compile(f"EAGLE-3: {words}")).first.wait_for()
            page.get_by_text("generate sums: 7 new").first.wait_for()
