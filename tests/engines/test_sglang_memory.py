"""Choosing SGLang's memory fraction and the concurrency. tests/sglang/test_memory.py holds them to SGLang's."""

import pytest

from draftmill.engines.sglang.memory import beside_trainer, fit_to_gpus
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.gpus import Gpu, list_gpus
from draftmill.target import Shape, Target
from tests.support.gpus import H200, RTX_PRO_6000, pretend_gpus

MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
SHAPE = Shape(61, 7168, 18_432, 64, 64, 128, 163_840, 262_144, 1e-5, {}, MLA)
KIMI = Target("moonshotai/Kimi-K2.5", "a" * 40, "KimiK25ForConditionalGeneration", "bfloat16", SHAPE, False, (1,))
KIMI_BYTES = 554 << 30


def fit(card, weights=KIMI_BYTES, tp=8, args="", **keys):
    name, mebibytes, capability = card
    settings = EngineSettings(kind="sglang", launch={"tp": tp, "args": args}, **keys)
    return fit_to_gpus(settings, KIMI, weights, [Gpu(name, mebibytes << 20, mebibytes << 20, capability)] * 8)


def test_kimi_on_96_gb_cards_gets_a_high_fraction_and_fewer_requests():
    chosen = fit(RTX_PRO_6000)
    flags = dict(zip(chosen.flags[::2], chosen.flags[1::2], strict=True))
    assert 0.92 <= float(flags["--mem-fraction-static"]) <= 0.94
    assert flags["--attention-backend"] == "flashinfer"
    assert 64 <= chosen.concurrency == int(flags["--max-running-requests"]) < 256


def test_an_h200_keeps_all_requests_and_a_small_model_keeps_sglangs_own_choice():
    assert (fit(H200).concurrency, fit(H200).flags[::2]) == (256, ("--mem-fraction-static",))
    assert fit(H200, weights=16 << 30).flags == ()


def test_what_the_recipe_sets_stands():
    chosen = fit(RTX_PRO_6000, args="--mem-fraction-static=0.85 --attention-backend triton")
    assert (chosen.flags, chosen.fraction, chosen.concurrency) == ((), 0.85, chosen.cache_tokens // 2048)
    assert fit(RTX_PRO_6000, concurrency=200).concurrency == 200
    assert fit(RTX_PRO_6000, args="--quantization fp8") is None


@pytest.mark.parametrize(
    ("args", "growth"), [("--dtype bfloat16", 1), ("--kv-cache-dtype fp8_e4m3", 2), ("--dcp-size 4", 4), ("--dp 2", 1)]
)
def test_a_flag_that_changes_the_bytes_of_a_token_keeps_the_fit(args, growth):
    usual, chosen = (fit(RTX_PRO_6000, args=f"--mem-fraction-static 0.9 {each}") for each in ("", args))
    assert chosen.cache_tokens == pytest.approx(growth * usual.cache_tokens, rel=0.001)
    assert "--mem-fraction-static" in fit(RTX_PRO_6000, args=args).flags


def test_data_parallel_attention_copies_the_attentions_weights():
    assert fit(H200, args="--attn-dp-size 8").weight_bytes - fit(H200).weight_bytes > 10e9


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"args": "--mem-fraction-static 0.7"}, "take --mem-fraction-static out"),
        ({"tp": 4}, "raise engine.launch.tp"),
        ({"args": "--base-gpu-id 2"}, "can use 6 GPUs"),
    ],
)
def test_what_could_not_start_is_refused_before_the_weights_load(keys, remedy):
    with pytest.raises(EngineError, match=remedy):
        fit(RTX_PRO_6000, **keys)


def test_online_the_server_makes_room_for_the_trainer(monkeypatch, tmp_path):
    def placed(weights, tp, trainer_gpus):
        monkeypatch.setattr("draftmill.engines.server.host.weight_sizes", lambda _: {"all": weights})
        return beside_trainer(LaunchSettings(tp=tp), KIMI, trainer_gpus)

    pretend_gpus(monkeypatch, tmp_path, H200, 8)
    assert placed(16 << 30, 4, 4) == ("--base-gpu-id", "4")
    assert placed(16 << 30, 1, 8) == ("--mem-fraction-static", "0.5")
    with pytest.raises(EngineError, match="no room for both"):
        placed(KIMI_BYTES, 8, 8)


def test_only_visible_gpus_count(monkeypatch, tmp_path):
    pretend_gpus(monkeypatch, tmp_path, H200, 8)
    assert [gpu.total_bytes for gpu in list_gpus()] == [143_771 << 20] * 8
    for visible, count in (("1,GPU-5a", 2), ("", 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert len(list_gpus()) == count
