"""`draftmill doctor`, and what `plan` says of this host."""

import json
import sys

import pytest
from transformers import GemmaConfig

from draftmill import api
from tests.support.gpus import H200, pretend_gpus
from tests.support.models import TINY, save_tiny_model
from tests.support.project import write_times

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(project, command):
    def doctor(*overrides, flags=()):
        code, output, errors = command(
            "doctor", project.recipe_file, "--json", *flags, *(f"--set={o}" for o in overrides)
        )
        assert "Traceback" not in errors
        found = json.loads(output)
        assert code == (not found["ok"])
        return {check["name"]: (check["status"], check["message"]) for check in found["checks"]}

    return doctor


def failures(checks):
    return {name: message for name, (status, message) in checks.items() if status == "failed"}


def test_a_sound_recipe_passes_each_check_and_leaves_nothing_behind(project, doctor):
    checks = doctor()
    assert failures(checks) == {}
    assert {"source sums", "target", "GPUs for the target", "room in the store", "store's rates", "host memory"} < set(
        checks
    )
    assert write_times(project.store) == {}


def test_one_pass_shows_every_fault_with_its_remedy(project, doctor):
    engine = f"engine={{kind: sglang, launch: {{tp: 8, python: {sys.executable}}}}}"
    failed = failures(
        doctor(engine, f"datasets.sums.source={project.folder}/gone.jsonl", f"store={project.recipe_file}/a")
    )
    assert list(failed) == ["source sums", "SGLang", "store", "GPUs for the target"]
    assert "has no SGLang; set engine.launch.python" in failed["SGLang"]
    assert "tp is 8, and this host has no GPU" in failed["GPUs for the target"]


def test_too_little_room_or_memory_fails(doctor, monkeypatch):
    monkeypatch.setattr("draftmill.planning.hardware._PROCESS_BYTES", 10**15)
    failed = failures(doctor("extraction.budget_gb=0.0001"))
    assert list(failed) == ["room in the store", "host memory"]
    assert "extraction.mode=online" in failed["room in the store"]


def test_gpus_that_are_too_few_fail_and_idle_ones_are_named(project, doctor, monkeypatch):
    pretend_gpus(monkeypatch, project.folder, H200, 4)
    checks = doctor("engine={kind: sglang, launch: {tp: 8}}", "training.processes=8", "training.accumulation=8")
    assert "can use 4 GPUs" in failures(checks)["GPUs for the target"]
    assert "this host has 4 GPUs" in failures(checks)["training"]
    assert doctor()["idle hardware"][1].startswith("Training uses 1 of this host's 4 GPUs")


@pytest.mark.parametrize(
    ("kind", "args", "gpus"),
    [
        ("sglang", "--attn-dp-size 2", 2),
        ("sglang", "--pp-size=2", 4),
        ("sglang", "--dp 4 --pipeline-parallel-size 2 --dp 2", 8),
        ("vllm", "--data_parallel_size 2 -pp=2", 8),
    ],
)
def test_plan_counts_the_hours_of_every_gpu_that_a_server_takes(project, kind, args, gpus):
    recipe = project.recipe(f"engine={{kind: {kind}, launch: {{tp: 2, args: {args}}}}}", "drafters=eagle3")
    generating = next(total for total in api.plan(recipe, gpu="H200").totals if total.stage == "generate")
    assert generating.gpu_hours / generating.hours == pytest.approx(gpus)


def test_after_a_rehearsal_plan_assumes_no_rate_or_length(project, doctor, command):
    checks = doctor(flags=["--rehearse"])
    assert (failures(checks), checks["rehearse evaluate"][0]) == ({}, "ok")
    assert {file.name for file in write_times(project.store)} == {"manifest.json"}
    stages = json.loads(command("plan", project.recipe_file, "--json")[1])["stages"]
    notes = [note for stage in stages if stage["stage"] != "tokenize" for note in stage["assumptions"]]
    assert not any(stage["cached"] for stage in stages)
    assert [note for note in notes if note.startswith("Assumed")] == []
    assert any("generate does" in note and "rehearsal" in note for note in notes)


@pytest.mark.parametrize(
    ("launch", "words"), [("{tp: 8}", "this host has no GPU"), ("{python: /gone/python}", "no such program")]
)
def test_plan_gives_its_figures_and_then_says_why_the_run_would_fail(project, command, launch, words):
    code, output, errors = command("plan", project.recipe_file, "--set", f"engine={{kind: sglang, launch: {launch}}}")
    assert (code, "GPU-hours" in output.splitlines()[0], words in errors) == (2, True, True)


def test_plan_refuses_a_class_that_run_refuses(project, command):
    model = save_tiny_model(project.folder / "gemma", GemmaConfig(**TINY, head_dim=16))
    code, _, errors = command("plan", project.recipe_file, "--set", f"target.model={model}")
    assert (code, "GemmaForCausalLM" in errors) == (2, True)


def test_plan_counts_gpu_hours_and_the_worst_case(generated, command, monkeypatch):
    pretend_gpus(monkeypatch, generated.folder, H200, 8)
    keys = "--set=engine={kind: sglang, launch: {tp: 8}}", "--set=datasets.sums.limit=20"
    planned = json.loads(command("plan", generated.recipe_file, "--json", *keys)[1])
    totals = {total["stage"]: total for total in planned["totals"]}
    assert totals["generate"]["gpu_hours"] == pytest.approx(8 * totals["generate"]["hours"])
    assert totals["train"]["gpu_hours"] == pytest.approx(totals["train"]["hours"])
    assert planned["hours"] == pytest.approx(sum(total["hours"] for total in totals.values()))
    assert planned["worst_case"]["new_bytes"] > planned["new_bytes"]
    assert min(planned["peak_host_bytes"], planned["peak_training_gpu_bytes"]) > 0


def test_someone_elses_world_size_is_never_passed_over(project, command, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert "WORLD_SIZE is 16, but draftmill joins no" in command("plan", project.recipe_file)[1]
    monkeypatch.setenv("RANK", "3")
    code, _, errors = command("run", project.recipe_file)
    assert (code, "RANK 3 of WORLD_SIZE 16" in errors) == (2, True)
