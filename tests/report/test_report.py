"""The page in a real browser, and the artifacts on a real Prefect server."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter

from draftmill.engines.embedded import TransformersEngine
from draftmill.errors import IntegrityError
from draftmill.flows.build import build_drafter
from tests.operations.support import browser_page
from tests.support.browser import Page
from tests.support.project import write_jsonl

pytestmark = pytest.mark.usefixtures("prefect_url")

MARKUP = '</div><script>document.title="x"</script><a href="a">\n```\n# [b](b) \u202e\x1b'


def artifacts_of(state):
    """Follows the links of the run's one card."""
    with get_client(sync_client=True) as client:
        of_run = ArtifactFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
        # A bar that stopped short stays on a failed run's page.
        (card,) = (a for a in client.read_artifacts(artifact_filter=of_run) if a.key or state.is_completed())
        linked = ArtifactFilter(id={"any_": re.findall(r"/artifacts/artifact/(.+)\)", card.data)})
        return {artifact.key: artifact for artifact in (card, *client.read_artifacts(artifact_filter=linked))}


def rows_under(heading, html):
    table = html.split(heading)[1].split("</table>")[0]
    return [re.findall(r"<td[^>]*>(.*?)</td>", row, re.DOTALL) for row in table.split("<tr>")[1:]]


def test_a_whole_run(project):
    write_jsonl(project.folder / "stories.jsonl", [f"{MARKUP} {n}" for n in range(9)])
    rows = [json.loads(line) for line in (project.folder / "sums.jsonl").read_text().splitlines()]
    write_jsonl(project.folder / "sums.jsonl", [*rows, rows[0], {"<b>": 1, "<script>": 2}, f"{MARKUP} 0"])
    state = build_drafter(project.recipe(), return_state=True)
    result = state.result()
    html = Path(result.report).read_text()

    page = Page(Path(result.report).as_uri())
    assert not [tag for tag, _ in page.elements if tag in ("script", "link", "iframe")]
    assert {value[:1] for _, attributes in page.elements for name, value in attributes.items() if name == "href"} == {
        "#"
    }
    assert [attributes["src"][:18] for tag, attributes in page.elements if tag == "img"] == ["data:image/svg+xml"] * 11
    for words in (
        MARKUP[:-2] + "\\u202e\\x1b",
        "τ by context length",
        result.advice,
        *result.recommendation.commands.values(),
    ):
        assert words in page.text

    overview = rows_under("From source to training", html)
    assert [row[:3] for row in overview] == [["sums", "27", "25"], ["stories", "9", "9"]]
    assert sum(int(row[-1]) for row in overview) == result.stages[-3].rows
    for row, section in zip(overview, html.split('id="dataset-')[1:], strict=True):
        assert rows_under("Where the rows went", section)[-1][2] == row[-1]
    assert all(words in page.text for words in ("line 25: the same prompt as line 1", "Another dataset has the same"))
    assert [row[0] for row in rows_under("<h3>Time and bytes", html)] == list(
        dict.fromkeys(s.stage for s in result.stages)
    )

    artifacts = artifacts_of(state)
    assert json.loads(artifacts["draftmill-samples"].data)[0]["Rows read"] == 27
    assert {artifacts[f"draftmill-{key}"].type for key in ("lengths-sums", "training", "acceptance")} == {"image"}
    assert not any("script" in str(artifact.data) for artifact in artifacts.values() if artifact.type != "image")


def test_it_opens_with_answers_and_can_be_read_on_a_phone(finished):
    finished.write_prompts("sums", 31)
    result = build_drafter(finished.recipe("training.epochs=1"))
    with browser_page(width=390) as page:
        page.goto(Path(result.report).as_uri())
        top = page.inner_text("body").partition("From source to training")[0]
        questions = "Is the data sound?", "Did training converge?", "What should I serve?", "What should I do next?"
        assert all(text in top for text in (*questions, "recipe: ", "training.epochs=1", result.recommended_command))
        assert all(text in top for text in ("This run can't tell.", "Add prompts"))
        assert re.search(r"Built on \d{4}-.*answers were cut off.*τ, the acceptance length, is", top, re.DOTALL)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        plots = [image.bounding_box() for image in page.locator("img").all()]
        assert {(plot["x"], plot["width"] > 340) for plot in plots} == {(16, True)}
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)")
        wrapping = [cell.bounding_box()["width"] for cell in page.locator("td.words:last-child").all()]
        assert min(wrapping) > 150
    assert rows_under("New and reused", Path(result.report).read_text())[0][:4] == ["sums", "Answers", "7", "24"]


def test_a_failed_validation_is_not_retried_and_has_its_report(kimi, monkeypatch, caplog):
    real, calls = TransformersEngine.extract, []

    def shifted(*arguments):
        calls.append(1)
        return (replace(states, final=states.final.roll(1, 0)) for states in real(*arguments))

    monkeypatch.setattr(TransformersEngine, "extract", shifted)
    state = build_drafter(kimi.recipe(), return_state=True)
    with pytest.raises(IntegrityError, match=r"^dataset sums: 12 of 12 samples") as raised:
        state.result()

    html = Path(str(raised.value).rpartition("Report: ")[2]).read_text()
    assert all(
        words in html for words in ("The run failed.", "No. In sums, 12 of 12", "<b>Quarantined:</b>", "Be brief")
    )
    assert rows_under("<h3>Findings", html)[0][:3] == ["rows_shifted", "error", "12"]
    assert json.loads(artifacts_of(state)["draftmill-findings"].data)[0]["Code"] == "rows_shifted"
    assert calls
    errors = [record.name for record in caplog.records if record.levelname == "ERROR"]
    assert errors == ["prefect.flow_runs"]
    assert not (kimi.store / "train").exists()
    with get_client(sync_client=True) as client:
        runs = [run for run in client.read_task_runs() if run.flow_run_id == state.state_details.flow_run_id]
    assert max(run.run_count for run in runs) == 1


@pytest.mark.operations
def test_every_command_works_on_s3(project, bucket, command):
    result = build_drafter(project.recipe(f"store={bucket}"), "validate")
    assert re.fullmatch(rf"{bucket}/report/\w+/report\.html", result.report)
    for name in ("validate", "inspect"):
        assert command(name, project.recipe_file, "--set", f"store={bucket}")[0] == 0
