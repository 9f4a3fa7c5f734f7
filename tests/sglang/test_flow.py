"""The whole flow on SGLang, the launcher, and the serving gate."""

import json
import shlex
import signal
import time

import httpx
import polars as pl
import psutil
import pytest

from draftmill.drafters.eagle3 import family as eagle3_family
from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.sglang.backend import SGLangBackend
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import EngineError, ServingGateError
from draftmill.flows.build import build_drafter
from draftmill.recipe import EngineSettings
from draftmill.runtime.progress import watching
from draftmill.samples.split import in_priority_order
from draftmill.stages.ngram import split_texts
from draftmill.store.tables import read_rows
from tests.sglang.support import PYTHON, running_server, sglang_processes
from tests.support.project import Project, write_jsonl
from tests.support.servers import API_KEY
from tests.test_supervisor import is_running, wait_for

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("prefect_url")]

LAUNCH = f"engine={{kind: sglang, concurrency: 16, launch: {{python: {PYTHON}}}}}"
GOOD_DRAFTER = [
    LAUNCH,
    "drafters=eagle3",
    "training.epochs=8",
    "extraction.shard_mb=1",
    "evaluation={max_served_gap: 0.02, served_shapes: 0}",
]


def samples(uri):
    return pl.read_parquet(f"{uri}/*.parquet").select("sample_id", "output_ids", "finish_reason").rows()


def attach(server):
    return f"engine={{kind: sglang, urls: ['{server.url}'], spool: {server.spool}, concurrency: 16}}"


def test_the_flow_runs_on_a_server_that_is_already_running_and_keeps_its_key_to_itself(project, server, prefect_url):
    keys = "--set", attach(server), "--set", "evaluation.temperature=0.5"
    process = project.start("--json", *keys, env={"PREFECT_API_URL": prefect_url})
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    result = json.loads(output)

    assert samples(result["stages"][1]["uri"]) == samples(project.stages().generate().uri)
    embedded = project.stages().evaluate()["tau"]
    assert embedded > 1.1  # Or equal figures would say little.
    assert result["acceptance"]["eagle3"] == pytest.approx(embedded, rel=0.02)
    assert result["evaluation"]["eagle3"]["served"] is None
    assert any(shape["sampled"] for shape in result["shapes"])
    assert API_KEY not in output + errors
    assert not any(API_KEY.encode() in file.read_bytes() for file in project.store.rglob("*") if file.is_file())


@pytest.mark.parametrize("mode", ["one_pass", "online"])
def test_states_need_no_second_pass_or_no_storage(project, server, mode):
    result = build_drafter(project.recipe(attach(server), f"extraction.mode={mode}", "drafters=eagle3"))
    store = project.stages().store
    assert [store.open(stage.path).manifest.stats["damaged"] for stage in result.stages[3:8:4]] == [0, 0]
    stored = {file.name.split("-")[0] for file in (project.store / "extract").rglob("*.pt")}
    assert stored == ({"captured"} if mode == "one_pass" else set())
    assert list(server.spool.iterdir()) == []
    assert result.acceptance == pytest.approx(build_drafter(project.recipe("drafters=eagle3")).acceptance, rel=0.02)


def test_the_printed_ngram_command_serves_in_just_the_steps_that_the_stage_reports(project):
    project.write_prompts("sums", 120)
    keys = "drafters=ngram", "evaluation.draft_length=7", "ngram.concurrency=1", "generation.max_new_tokens=24"
    result, stages = build_drafter(project.recipe(*keys)), project.stages(*keys)
    assert "external-corpus-path" in result.serve_command
    datasets = in_priority_order(stages.answered(), stages.recipe.weights)
    held_out = split_texts(stages.workspace, datasets).held_out
    requests = [GenerationRequest(str(n), text.tokens[: text.prompt_length], 24) for n, text in enumerate(held_out)]

    with running_server(shlex.split(result.serve_command)[3:], project.folder / "log") as url:
        engine = SGLangEngine(stages.target, EngineSettings(kind="sglang", urls=[url]))
        try:
            engine.connect()
            # The trie has learnt the warm-up and the checks.
            httpx.post(
                f"{url}/flush_cache", headers={"Authorization": f"Bearer {API_KEY}"}, trust_env=False
            ).raise_for_status()
            served = [next(engine.generate([[request]], Sampling(), logprobs=False)) for request in requests]
        finally:
            engine.release()
    assert [completion.output_ids for completion in served] == [text.output.tolist() for text in held_out]
    assert sum(completion.verification_steps for completion in served) == result.evaluation["ngram"]["steps"]
    assert result.acceptance["ngram"] > 1.2


def test_a_prompt_that_the_server_has_no_room_for_is_set_aside_up_to_a_ceiling(project, server):
    write_jsonl(project.folder / "sums.jsonl", ["one", "~" * 300, "two", "three"])
    with pytest.raises(EngineError, match=r"1 of 4 samples; .*--context-length.* generation\.max_refused"):
        build_drafter(project.recipe(attach(server)), "validate")

    result = build_drafter(project.recipe(attach(server), "generation.max_refused=0.3"), "validate")
    assert [stage.rows for stage in result.stages[:4]] == [4, 3, 3, 3]
    (shard,) = project.stages().store.open(result.stages[1].path).shards()
    assert list(shard.stats["refused"]) == [list(read_rows(project.stages().tokenize()))[1]["sample_id"]]


@pytest.fixture(scope="module")
def launched(tmp_path_factory, tiny_model, prefect_url):
    """A whole run on a launched server, which is killed once in generation and once in extraction."""
    project = Project(tmp_path_factory.mktemp("launched"), tiny_model)
    project.write_prompts("sums", 200)
    others = set(sglang_processes())
    project.kills, project.servers_in_training, project.seen = [], set(), set()

    def watch(meter):
        if meter.label == "train" and meter.done == 1:
            project.servers_in_training |= set(sglang_processes()) - others
        if meter.label in ("generate sums", "extract sums") and meter.done == 50:
            ours = [process for process in sglang_processes() if process not in others]
            project.seen |= set(ours)
            project.kills.append(len([process for process in ours if "serve_cpu.py" in " ".join(process.cmdline())]))
            ours[0].kill()

    with watching(watch):
        project.result = build_drafter(project.recipe(*GOOD_DRAFTER))
    project.left_over = set(sglang_processes()) - others
    return project


def test_one_server_serves_all_datasets_and_is_gone_before_training(launched):
    assert launched.kills == [1, 1]
    assert launched.servers_in_training == launched.left_over == set()
    assert not any(map(is_running, launched.seen))


def test_killing_the_server_loses_and_doubles_no_sample(launched):
    assert samples(launched.result.stages[1].uri) == samples(launched.stages().generate().uri)
    assert [stage.rows for stage in launched.result.stages[:3]] == [200] * 3
    verdicts = launched.stages().store.open(launched.result.stages[3].path).manifest.stats
    assert (verdicts["samples"], verdicts["damaged"], verdicts["second_pass"]) == (200, 0, 4)


def test_the_export_serves_with_the_same_output_and_the_offline_tau(launched):
    served = launched.result.evaluation["eagle3"]["served"]
    assert served["identical_outputs"] == served["samples"] == 32
    assert served["tau"] > 1.5
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.02)
    assert min(served["tokens_per_second"], served["tokens_per_second_without_drafter"]) > 0


def test_a_cached_run_starts_no_server(launched):
    result = build_drafter(launched.recipe(*GOOD_DRAFTER, "engine.launch.python=/bin/false"))
    assert all(stage.cached for stage in result.stages)


def shifted_layers(monkeypatch):
    monkeypatch.setattr(SGLangBackend, "layer_ids", lambda _, target, layers, *more: list(layers))


def first_ids_for_d2t(monkeypatch):
    real = eagle3_family.sglang_weights
    monkeypatch.setattr(eagle3_family, "sglang_weights", lambda w, dtype: real(w | {"d2t": 0 * w["d2t"]}, dtype))


@pytest.mark.parametrize(("version", "fault"), [(101, shifted_layers), (102, first_ids_for_d2t)])
def test_a_wrong_export_fails_the_gate(launched, monkeypatch, version, fault):
    monkeypatch.setattr("draftmill.stages.export.STAGE_VERSION", version)
    fault(monkeypatch)
    with pytest.raises(ServingGateError, match=r"(?s)a gap of .*the layers.*d2t") as caught:
        build_drafter(launched.recipe(*GOOD_DRAFTER))
    print(str(caught.value).splitlines()[0])


def test_a_server_that_dies_at_the_start_shows_its_log(project):
    with pytest.raises(EngineError, match=r"(?s)before it was ready.*unrecognized arguments: --no-such-flag"):
        build_drafter(project.recipe(LAUNCH, "engine.launch.args=--no-such-flag"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "cancelled"])
def test_no_process_outlives_the_run(project, prefect_url, how):
    project.write_prompts("sums", 3000)
    process = project.start("--set", LAUNCH, env={"PREFECT_API_URL": prefect_url})
    while not any(project.store.glob("generate/sums/*/*.parquet")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.05)
    assert len(sglang_processes(process.pid)) >= 3
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    _, errors = process.communicate(timeout=120)
    wait_for(lambda: not any(map(is_running, family)))
    assert "Traceback" not in errors
    assert not any(project.store.glob("generate/sums/*/manifest.json"))


def test_a_rehearsal_goes_through_to_a_served_export(project, command):
    code, output, errors = command("doctor", project.recipe_file, "--rehearse", "--set", LAUNCH)
    assert code == 0, output + errors
    assert "SGLang: version 1.0.1" in output
    assert "rehearse evaluate: SGLang serves the export, and 4 of 4 outputs equal plain decoding" in output


def test_a_rehearsal_with_too_small_a_memory_fraction_names_the_remedy(project, command):
    keys = "--set", LAUNCH, "--set", "engine.launch.args=--mem-fraction-static 0.000001"
    code, output, _ = command("doctor", project.recipe_file, "--rehearse", *keys)
    assert code == 1
    assert "failed   rehearse start-up: " in output
    assert "Its memory fraction is too small: take --mem-fraction-static out" in output
