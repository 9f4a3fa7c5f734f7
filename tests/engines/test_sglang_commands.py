"""A printed command gives the target's own output."""

import shlex
from dataclasses import replace

import pytest

from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import Speculation, ngram_speculation
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.target.profiles import KIMI as KIMI_PROFILE
from tests.engines.test_sglang_memory import KIMI, KIMI_BYTES
from tests.support.gpus import H200, RTX_PRO_6000, pretend_gpus

LLAMA = replace(KIMI, architecture="LlamaForCausalLM", shape=replace(KIMI.shape, mla=None))
CHAIN, TREE = Speculation("EAGLE3", "d", 3), Speculation("EAGLE3", "d", 5, topk=4, draft_tokens=16)


def ngram(breadth):
    settings = {"draft_tokens": 4, "max_depth": 8, "max_breadth": breadth, "match_type": "BFS", "external_budget": 1}
    return ngram_speculation(settings, "d", 1000)


def printed(target, speculation, launch, flag="--attention-backend"):
    return value_of(shlex.split(SGLANG.command(target, speculation, launch)), flag)


@pytest.mark.parametrize(
    ("card", "for_chains", "for_trees"), [(RTX_PRO_6000, "flashinfer", "triton"), (H200, "fa3", "fa3")]
)
def test_kimis_trees_get_a_back_end_that_keeps_their_mask(monkeypatch, tmp_path, card, for_chains, for_trees):
    pretend_gpus(monkeypatch, tmp_path, card, 8)
    monkeypatch.setattr("draftmill.engines.server.host.weight_sizes", lambda _: {"all": KIMI_BYTES})
    launch = SGLANG.serving_launch(EngineSettings(kind="sglang", launch={"tp": 8}), KIMI, 3 << 30)
    assert [printed(KIMI, each, launch) for each in (CHAIN, TREE, ngram(4))] == [for_chains, for_trees, for_trees]
    assert printed(KIMI, CHAIN, launch, "--max-running-requests")


@pytest.mark.parametrize(
    ("target", "args", "expected"),
    [
        (KIMI, "", "triton"),
        (KIMI, "--attention-backend=flashinfer", "triton"),
        (KIMI, "--attention-backend fa3 --decode-attention-backend flashmla", "triton"),
        (LLAMA, "--attention-backend trtllm_mha", "triton"),
        (LLAMA, "--attention-backend flashinfer", "flashinfer"),
        (LLAMA, "", None),
    ],
)
def test_a_back_end_that_would_drop_a_trees_mask_is_replaced(target, args, expected):
    assert printed(target, TREE, LaunchSettings(args=args)) == expected
    assert "flashmla" not in SGLANG.command(target, TREE, LaunchSettings(args=args))


@pytest.mark.parametrize(
    ("args", "breadth"), [("", "2"), ("--attention-backend fa3", "2"), ("--attention-backend triton", "1")]
)
def test_a_breadth_of_1_is_printed_only_for_a_back_end_that_always_masks(args, breadth):
    assert printed(LLAMA, ngram(1), LaunchSettings(args=args), "--speculative-ngram-max-bfs-breadth") == breadth


@pytest.mark.parametrize("engine", SERVING_BACKENDS)
def test_kimi_is_served_with_its_parsers(engine):
    command = SERVING_BACKENDS[engine].command(replace(KIMI, profile=KIMI_PROFILE), CHAIN)
    assert "--reasoning-parser kimi_k2 --tool-call-parser kimi_k2" in command


@pytest.mark.parametrize(
    ("args", "interval"),
    [
        ("", "4"),
        ("--prefill-decode-interval=0", "0"),
        ("--attn-dp-size 8", None),
        ("--attn-dp-size 1", "4"),
    ],
)
def test_prefills_are_gathered_for_generation_but_not_in_the_printed_command(args, interval):
    settings = EngineSettings(kind="sglang", launch={"args": args})
    assert value_of(SGLANG.for_generation(settings).launch.args, "--prefill-decode-interval") == interval
    served = printed(LLAMA, CHAIN, SGLANG.serving_launch(settings, LLAMA, 0), "--prefill-decode-interval")
    assert served == ("0" if "interval" in args else None)
