"""Speeds come from real servers, and what is recommended is what was served."""

import json
import shlex
from pathlib import Path

import httpx
import pytest

from draftmill.engines.server.launcher import LaunchedServer
from draftmill.errors import ServingGateError
from draftmill.flows.build import build_drafter
from draftmill.planning.budget import Ladder
from draftmill.planning.rates import StageRates
from draftmill.stages.workspace import open_workspace
from tests.sglang.support import PYTHON
from tests.support.mtp import save_with_mtp_head
from tests.support.project import Project

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("prefect_url")]

KEYS = (
    *("training.epochs=6", "training.batch_tokens=400", "extraction.shard_mb=1", "generation.shard_rows=64"),
    "evaluation={live_samples: 0, sweep_samples: 4, served_samples: 12, served_shapes: 0}",
)


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_model):
    """A project whose drafters were made with no server."""
    project = Project(tmp_path_factory.mktemp("bench"), tiny_model)
    project.write_prompts("sums", 120)
    return project


@pytest.fixture
def launched(monkeypatch):
    """The flags of each server that is started. Each must refuse a caller that has only what other users can see."""
    started, real, wait = [], LaunchedServer.__init__, LaunchedServer._wait_until_healthy

    def trying_the_door(self, process):
        wait(self, process)
        assert httpx.get(f"{self.url}/server_info", trust_env=False).status_code == 401
        assert self.api_key not in " ".join(self._command) + self.log.read_text()

    def recording(self, target, settings, flags, spool):
        started.append(list(flags))
        real(self, target, settings, flags, spool)

    monkeypatch.setattr(LaunchedServer, "__init__", recording)
    monkeypatch.setattr(LaunchedServer, "_wait_until_healthy", trying_the_door)
    return started


def flags_of(command):
    """Leaves out the folders, since a stored drafter is served from a verified copy."""
    words = shlex.split(command)[5:] if isinstance(command, str) else command
    return [word for word in words if not word.startswith("/")]


def test_bench_times_each_drafter_once_and_runs_the_report_and_the_card_show_it(built, command, launched):
    keys = [word for key in KEYS for word in ("--set", key)]
    before = json.loads(command("run", built.recipe_file, "--json", *keys)[1])
    assert (before["recommended"], before["recommendation"]["speed_up"], before["speeds"]) == (None, None, None)

    asked = "--launch", f"python={PYTHON}", "--concurrency", "1", "4", "--json"
    code, output, errors = command("bench", built.recipe_file, *asked, *keys)
    assert code == 0, errors
    result = json.loads(output)
    plain, eagle3, ngram = rows = result["served"]
    assert [row["drafter"] for row in rows] == [None, "eagle3", "ngram"]
    assert [flags_of(row["command"]) for row in rows] == list(map(flags_of, launched))
    assert eagle3["timings"][0]["tau"] == pytest.approx(before["acceptance"]["eagle3"], rel=0.2)
    assert ngram["timings"][0]["tau"] > 1
    for index, best in enumerate(result["best"]):
        fastest = max(rows, key=lambda row: row["timings"][index]["tokens_per_second"])
        assert (best["drafter"], best["command"]) == (fastest["drafter"], fastest["command"])
    speed_up = eagle3["timings"][1]["tokens_per_second"] / plain["timings"][1]["tokens_per_second"]

    (row,) = json.loads(command("runs", built.recipe_file, "--json")[1])
    assert (row["speed_up"], row["concurrency"]) == (pytest.approx(speed_up), 4)
    listed = command("runs", built.recipe_file)[1].splitlines()
    assert f"{ngram['timings'][1]['tokens_per_second']:,.0f} tokens/s" in next(x for x in listed if " ngram " in x)
    after = json.loads(command("run", built.recipe_file, "--json", *keys)[1])
    assert (after["recommendation"]["basis"], after["recommendation"]["command"]) == (
        "measured",
        result["best"][1]["command"],
    )
    assert after["report"] == result["report"]
    assert f"{speed_up:.2f}x" in Path(result["report"]).read_text()
    assert command("gc", built.recipe_file, "--delete", *keys)[0] == 0
    assert command("publish", built.recipe_file, built.folder / "published", "--id", "latest:eagle3")[0] == 0
    assert f"| {speed_up:.2f} | `--speculative-num-steps 3" in (built.folder / "published/README.md").read_text()
    assert len(launched) == 3


def test_sampling_is_served_at_the_replays_tau_in_four_starts_once_a_budget_is_spent(built, launched, monkeypatch):
    engine = f"engine={{kind: sglang, launch: {{python: {PYTHON}}}}}"
    keys = *KEYS, engine, "drafters=eagle3", "generation={temperature: 0.3, top_p: 0.95, max_new_tokens: 16}"
    keys += "budget.gpu_hours=1e-6", "evaluation.served_shapes=2"
    monkeypatch.setattr("draftmill.evaluation.servers.USUAL_LOADS", (1,))
    monkeypatch.setattr("draftmill.planning.budget.FIRST_PROMPTS", 1000)  # Any budget buys its first round.
    result = build_drafter(built.recipe(*keys))
    sampled = result.evaluation["eagle3"]["served"]["sampled"]
    assert (sampled["temperature"], sampled["was_greedy"]) == (0.3, False)
    assert sampled["tau"] == pytest.approx(sampled["offline_tau"], rel=0.01)
    assert sampled["tau"] > 1.05
    # The answers, the drafter, the target alone, and the states of what those gave. The measurement takes no more.
    assert len(launched) == 4
    as_served = built.recipe(*keys, "evaluation.served_shapes=0")
    workspace = open_workspace(as_served)
    assert Ladder(workspace, as_served, {}, StageRates(workspace)).closing_servers == len(launched[1:])
    assert (result.speeds.loads, len(result.speeds.served)) == ([8], 1)
    assert (result.speeds.temperature, result.recommendation.basis) == (0.3, "measured")
    assert flags_of(result.recommendation.command) in map(flags_of, launched)
    assert "--prefill-decode-interval" not in result.recommendation.command
    assert all(stage.cached for stage in build_drafter(built.recipe(*keys)).stages)
    assert len(launched) == 4


@pytest.mark.thorough
def test_a_server_that_ignores_the_temperature_fails_the_gate(built, monkeypatch):
    monkeypatch.setenv("RIG_IGNORES_TEMPERATURE", "1")
    engine = f"engine={{kind: sglang, launch: {{python: {PYTHON}}}}}"
    with pytest.raises(ServingGateError, match="decodes greedily at temperature 1"):
        build_drafter(built.recipe(*KEYS, engine, "drafters=eagle3", "evaluation.temperature=1"))


@pytest.mark.thorough
def test_the_mtp_head_is_timed_beside_a_saved_drafter_that_sglang_would_misread(project, command, monkeypatch):
    monkeypatch.setenv("RIG_MODEL_FILES", "deepseek_nextn")
    model = save_with_mtp_head(project.folder / "model", has_experts=True)
    project.write_prompts("sums", 120)
    keys = *KEYS, f"target.model={model}", "drafters=eagle3", "training.attention=mla"
    for_vllm = project.stages(*keys, "export.engine=vllm").export().uri
    asked = "--drafter", for_vllm, "--launch", f"python={PYTHON}", "--concurrency", "4", "--json"
    code, output, errors = command("bench", project.recipe_file, *asked, *(w for key in keys for w in ("--set", key)))
    assert code == 0, errors
    _, saved, head = json.loads(output)["served"]
    print(saved, head)
    assert (head["drafter"], head["fault"], saved["fault"]) == ("mtp", None, None)
    assert "--speculative-algorithm NEXTN" in head["command"]
    assert for_vllm not in saved["command"]
    assert (head["timings"][0]["tau"] > 1, saved["timings"][0]["tau"] > 1.1) == (True, True)


def test_a_stored_drafter_generates_the_same_answers_where_it_measures_faster(finished, launched, monkeypatch):
    engine = f"engine={{kind: sglang, concurrency: 4, launch: {{python: {PYTHON}, drafter: auto}}}}"
    recipe = finished.recipe(engine, "evaluation.served_samples=2")
    monkeypatch.setattr("draftmill.history.generating.LEAST_SPEED_UP", 0)  # No test may depend on a speed.
    result = build_drafter(recipe, "generate")
    assert ["EAGLE3" in flags for flags in launched] == [False, True, True]
    store = finished.stages().store
    for stage in result.stages[1::2]:
        assert store.open(stage.path).manifest.content == finished.stages().generate(stage.dataset).manifest.content

    plain = build_drafter(finished.recipe(engine, "engine.launch.drafter=none"), "generate")
    assert all(stage.cached for stage in (*plain.stages, *build_drafter(recipe, "generate").stages))
    assert len(launched) == 3
