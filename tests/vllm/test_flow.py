"""From prompts to a gated drafter on a launched vLLM, for a DeepSeek that has an MTP head."""

import json
from pathlib import Path

import httpx
import polars as pl
import pytest

from draftmill.drafters.block.formats import VLLM_LAYER_IDS, encode_config
from draftmill.engines.server.launcher import LaunchedServer
from draftmill.errors import ServingGateError
from draftmill.evaluation.servers import Servers
from draftmill.flows.build import build_drafter
from tests.support.mtp import save_with_mtp_head
from tests.support.project import Project
from tests.vllm.support import PYTHON, assert_serves, flags_of

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("prefect_url")]

ON_VLLM = f"engine={{kind: vllm, concurrency: 16, launch: {{python: {PYTHON}}}}}"
GAP = 0.05  # The gate's default. These few answers take about 30 steps, so one step is over 3%.
KEYS = (
    *("datasets=[{name: sums, source: sums.jsonl}]", "generation={max_new_tokens: 12, shard_rows: 64}"),
    *(
        "extraction={layers: [5, 6, 7], mode: one_pass, shard_mb: 1}",
        "training.epochs=12",
        "training.held_out=0.1",
        "ngram.depths=4",
    ),
    "evaluation={served_samples: 6, served_concurrency: 1, served_shapes: 0, sweep_samples: 0}",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, prefect_url):
    folder = tmp_path_factory.mktemp("flow")
    project = Project(folder, save_with_mtp_head(folder / "model"))
    project.write_prompts("sums", 80)
    project.launches, project.without_a_key, project.plain = [], set(), None
    launch, wait, serve = LaunchedServer.__init__, LaunchedServer._wait_until_healthy, Servers.serve

    def recording(self, target, settings, flags, spool):
        project.launches.append(list(flags))
        launch(self, target, settings, flags, spool)

    def trying_the_door(self, process):
        wait(self, process)
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            replies = client.get("/metrics"), client.post("/invocations", json={"prompt": "a", "max_tokens": 1})
        project.without_a_key |= {reply.status_code for reply in replies}
        assert self.api_key not in " ".join(self._command) + self.log.read_text()

    def keeping_the_plain_one(self, drafter, label, **options):
        """Later runs of this module then spare a start."""
        if drafter is None:
            project.plain = project.plain or serve(self, None, label)
        return serve(self, drafter, label, **options) if drafter else project.plain

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(LaunchedServer, "__init__", recording)
        patch.setattr(LaunchedServer, "_wait_until_healthy", trying_the_door)
        patch.setattr(Servers, "serve", keeping_the_plain_one)
        project.result = build_drafter(project.recipe(*KEYS, ON_VLLM))
        yield project


def answers(uri):
    return pl.read_parquet(f"{uri}/*.parquet").select("sample_id", "output_ids", "finish_reason").rows()


def test_the_answers_are_transformers_and_the_captured_states_pass_validation(run):
    _, generated, _, validated, *_ = run.result.stages
    assert answers(generated.uri) == answers(run.stages(*KEYS).generate().uri)
    verdicts = run.stages(*KEYS).store.open(validated.path).manifest.stats
    assert (verdicts["samples"], verdicts["damaged"], verdicts["second_pass"]) == (80, 0, 4)
    assert any((run.store / "extract").rglob("captured-*"))


def test_the_export_is_vllms_and_serves_at_the_replays_tau(run):
    assert "speculators_config" in json.loads(Path(run.result.drafter, "config.json").read_text())
    assert_serves(run.result.evaluation["eagle3"]["served"], least_samples=6, gap=GAP)


def test_no_path_of_a_launched_server_but_health_is_open(run):
    assert run.without_a_key == {401}


def test_the_mtp_head_and_the_ngram_drafter_are_timed_beside_it_and_the_fastest_is_recommended(run):
    speeds, recommendation = run.result.speeds, run.result.recommendation
    print([(each.drafter, each.fault, each.timings) for each in speeds.served])
    assert (speeds.engine, [each.drafter for each in speeds.served]) == ("vllm", ["eagle3", "ngram", "mtp"])
    assert all(each.outputs["identical_outputs"] == 6 and each.at(1).tau > 1 for each in speeds.served)
    fastest = speeds.best(1)
    assert recommendation.drafter == (fastest and fastest.drafter)
    assert "the MTP head with 3 drafted tokens" in Path(run.result.report).read_text()


def test_each_printed_command_is_the_one_that_was_served(run):
    _, eagle3, plain, ngram, mtp = map(flags_of, run.launches[:5])
    commands = run.result.recommendation.commands
    assert all(
        command.startswith("vllm serve ") for command in (*commands.values(), *run.result.serve_commands.values())
    )
    assert ([flags_of(commands[name]) for name in ("eagle3", "ngram", "mtp")], plain) == ([eagle3, ngram, mtp], [])


def test_a_cached_run_starts_no_server(run):
    result = build_drafter(run.recipe(*KEYS, ON_VLLM, "engine.launch.python=/bin/false"))
    assert all(stage.cached for stage in result.stages)
    assert result.recommendation == run.result.recommendation


def test_a_dspark_passes_the_gate_and_fails_it_with_wrong_layers(run, monkeypatch):
    """So small an EAGLE-3 drafts mostly by the last token, where a block drafter knows the text only by the states."""
    keys = *KEYS, ON_VLLM, "drafters=dspark", "evaluation.live_samples=0"
    assert_serves(run.stages(*keys).evaluate()["served"], least_samples=6, gap=GAP)

    wrong = {VLLM_LAYER_IDS: [1, 2, 3]}
    monkeypatch.setattr("draftmill.stages.export.STAGE_VERSION", 101)
    monkeypatch.setattr("draftmill.drafters.block.family.encode_config", lambda *given: encode_config(*given) | wrong)
    with pytest.raises(ServingGateError, match=r"(?s)vLLM serves the drafter at .*a gap of .*the layers") as caught:
        run.stages(*keys).evaluate()
    print(str(caught.value).splitlines()[0])
