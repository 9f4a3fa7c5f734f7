"""What vLLM is told: the recipe's defaults, its flags, and its fit to the cards."""

import json
import shlex
from dataclasses import replace

import pytest

from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import Speculation
from draftmill.engines.vllm.memory import beside_trainer, fit_to_gpus
from draftmill.errors import EngineError, RecipeError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.gpus import Gpu
from draftmill.stages.bench import worth_serving
from tests.engines.test_sglang_memory import KIMI, KIMI_BYTES
from tests.support.gpus import H200, RTX_PRO_6000, pretend_gpus

VLLM = SERVING_BACKENDS["vllm"]


def fit(card, tp=8, args="", layers=()):
    name, mebibytes, capability = card
    settings = EngineSettings(kind="vllm", launch={"tp": tp, "args": args})
    return fit_to_gpus(
        settings, KIMI, KIMI_BYTES, [Gpu(name, mebibytes << 20, mebibytes << 20, capability)] * 8, layers
    )


def test_the_export_and_the_key_follow_the_engine_and_the_gate_may_have_its_own(project):
    on_vllm = project.recipe("engine={kind: vllm, launch: {tp: 2, args: --enforce-eager}}")
    assert (on_vllm.export.engine, on_vllm.engine.key_variable) == ("vllm", "VLLM_API_KEY")
    assert on_vllm.serving == on_vllm.engine

    ungated = on_vllm.revised(export={"engine": "sglang"})
    assert (ungated.serving, ungated.launch_to_serve) == (None, LaunchSettings(tp=2))
    gated = project.recipe(
        "engine={kind: sglang, urls: ['http://a']}", "export={engine: vllm, launch: {tp: 4}}"
    ).serving
    assert (gated.kind, gated.urls, gated.launch.tp) == ("vllm", (), 4)
    with pytest.raises(RecipeError, match="export: `launch` needs `engine"):
        project.recipe("export.launch.tp=2")
    with pytest.raises(RecipeError, match=r"belongs in engine\.launch"):
        project.recipe("export={engine: vllm, launch: {drafter: auto}}")


@pytest.mark.parametrize("flag", ["--speculative-config", "--speculative_config.method", "-sc", "-tp", "--kv-transfer"])
def test_a_flag_that_draftmill_sets_is_refused(project, flag):
    with pytest.raises(RecipeError, match="leave out"):
        project.recipe(f"engine={{kind: vllm, launch: {{args: '{flag} x'}}}}")


def test_the_command_keeps_the_recipes_flags_but_no_secret():
    command = VLLM.command(KIMI, None, LaunchSettings(tp=8, args="--kv-cache-dtype fp8 --hf-token not-for-print"))
    assert "--tensor-parallel-size 8 --kv-cache-dtype fp8 --hf-token" in command
    assert "not-for-print" not in command


def test_the_mtp_head_is_read_at_the_targets_revision():
    head = Speculation("NEXTN", "", 2)
    config = json.loads(value_of(shlex.split(VLLM.command(KIMI, head)), "--speculative-config"))
    assert config == {"method": "mtp", "revision": KIMI.revision, "num_speculative_tokens": 2}
    words = shlex.split(SERVING_BACKENDS["sglang"].command(KIMI, head))
    assert value_of(words, "--speculative-draft-model-revision") == KIMI.revision
    assert "--speculative-draft-model-path" not in words


def test_only_chains_are_worth_serving():
    shapes = worth_serving(VLLM, Speculation("EAGLE3", "", 3), ())
    assert [(each.draft_length, each.topk, each.adaptive) for each in shapes] == [(n, 1, False) for n in (3, 1, 5)]


def test_a_class_that_gives_no_final_state_is_refused_before_any_start():
    with pytest.raises(RecipeError, match="GlmMoeDsaForCausalLM does not give the last layer's output"):
        VLLM.check_capturable(replace(KIMI, architecture="GlmMoeDsaForCausalLM"), [2, 30, 58])


def test_deepseeks_embedding_is_refused_since_it_would_crash_the_server():
    with pytest.raises(RecipeError, match="from layer 1 up, not 0"):
        VLLM.check_capturable(KIMI, [0, 30, 58])


def test_a_context_that_may_not_fit_is_left_to_vllm_to_shorten():
    assert (fit(RTX_PRO_6000).flags, fit(H200).flags) == (("--max-model-len", "auto"), ())
    assert fit(RTX_PRO_6000, args="--max_model_len 8192").flags == ()


def test_captured_states_take_room_in_the_cache():
    plain, capturing = fit(RTX_PRO_6000), fit(RTX_PRO_6000, layers=range(6))
    assert capturing.cache_tokens / plain.cache_tokens == pytest.approx(70_272 / (70_272 + 100_352), rel=0.001)
    assert capturing.concurrency < plain.concurrency / 2


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [({"tp": 4}, "raise engine.launch.tp"), ({"args": "--gpu-memory-utilization 0.6"}, "raise --gpu-memory-util")],
)
def test_what_could_not_start_is_refused_before_the_weights_load(keys, remedy):
    with pytest.raises(EngineError, match=remedy):
        fit(RTX_PRO_6000, **keys)


def test_online_the_server_makes_room_for_the_trainer(monkeypatch, tmp_path):
    pretend_gpus(monkeypatch, tmp_path, H200, 8)
    monkeypatch.setattr("draftmill.engines.server.host.weight_sizes", lambda _: {"all": 16 << 30})
    assert beside_trainer(LaunchSettings(tp=2), KIMI, 4) == ("--device-ids", "4,5")
    assert beside_trainer(LaunchSettings(tp=2, args="-dp 2"), KIMI, 4) == ("--device-ids", "4,5,6,7")
    assert beside_trainer(LaunchSettings(), KIMI, 8) == ("--gpu-memory-utilization", "0.5")
