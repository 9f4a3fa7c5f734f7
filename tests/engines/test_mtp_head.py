"""The head that a target comes with: finding it, naming it, and recommending it."""

import json

import pytest
import safetensors.torch
import torch

from draftmill.engines.serving import Speculation
from draftmill.errors import RecipeError
from draftmill.evaluation.recommendation import Advisor
from draftmill.evaluation.speeds import speeds_of
from draftmill.target.mtp import MtpHead, find_mtp_head
from tests.stages.test_advice import BOTH, CHAIN, COSTS, SETTINGS, served, speeds
from tests.support.families import save_family
from tests.support.models import target_of
from tests.support.mtp import save_with_mtp_head

HEAD = Speculation("NEXTN", "", 3)


@pytest.mark.parametrize(
    ("keeps_weights", "status", "words"),
    [(True, "ok", "an MTP head of its own"), (False, "warning", "its weights have none")],
)
def test_doctor_and_plan_name_the_head_or_its_loss(project, command, keeps_weights, status, words):
    keys = "--set", f"target.model={save_with_mtp_head(project.folder / 'model', keeps_weights=keeps_weights)}"
    checks = json.loads(command("doctor", project.recipe_file, "--json", *keys)[1])["checks"]
    assert [(each["status"], words in each["message"]) for each in checks if each["name"] == "MTP head"] == [
        (status, True)
    ]
    assert words in command("plan", project.recipe_file, *keys)[1]


def test_qwens_head_is_found_by_its_tensors_alone(tmp_path, tiny_model):
    target = target_of(save_family(tmp_path, "qwen3-next"))
    assert [find_mtp_head(each) for each in (target, target_of(tiny_model))] == [None, None]
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {"mtp.fc.weight": torch.zeros(64, 128)}, tmp_path / "model.safetensors")
    assert find_mtp_head(target) == MtpHead(declared_by=None, has_weights=True)


@pytest.mark.parametrize(("speed_up", "winner"), [(1.9, "mtp"), (1.3, "eagle3")])
def test_it_is_recommended_when_it_wins(speed_up, winner):
    measured = speeds(served("eagle3", CHAIN, 1.6, 1.6, 1.6), served("mtp", HEAD, *[speed_up] * 3))
    choice = Advisor(BOTH, SETTINGS, measured, has_mtp_head=True).choose()
    assert (choice.drafter, choice.options["mtp"].speed_up) == (winner, speed_up)
    assert choice.text.startswith("Serve the target's own MTP head") is (winner == "mtp")
    assert "has not been timed" not in choice.text


@pytest.mark.parametrize("settings", [SETTINGS, COSTS])
def test_advice_without_its_timing_says_so(settings):
    assert "own MTP head has not been timed" in Advisor(BOTH, settings, has_mtp_head=True).choose().text


def test_a_timing_of_the_head_alone_is_not_taken_for_a_runs():
    assert speeds_of([speeds(served("mtp", HEAD, 2, 2, 2))], "r", {"export/a": "eagle3", "mtp": "mtp"}) is None


def test_no_drafter_can_take_its_name(project):
    with pytest.raises(RecipeError, match="the target's own head"):
        project.recipe("drafters=[{name: mtp, family: eagle3}]")
