"""States from SGLang on a GPU, with CUDA graphs and overlap, against states from transformers."""

import os
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sglang.command import capture_flags, capture_ids, launch_flags
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.engines.sglang.launcher import LaunchedSGLang
from draftmill.integrity.tensors import row_errors
from draftmill.recipe import EngineSettings, LaunchSettings
from tests.support.models import SMOLLM, target_of

pytestmark = pytest.mark.gpu

LAYERS = [2, 15, 27]
FLAGS = "--mem-fraction-static 0.9 --max-total-tokens 60000 --chunked-prefill-size 256 --cuda-graph-bs-decode 1 8 32 64"


def errors_by_part(found, expected):
    """Gives each row's error, in the three aux layers and the final one."""
    expected = {states.sample_id: states for states in expected}
    pairs = [(ours, expected[ours.sample_id]) for ours in found]
    assert len(pairs) == len(expected)
    assert all(torch.equal(ours.token_ids.long(), theirs.token_ids.long()) for ours, theirs in pairs)
    parts = [[(*states.aux.chunk(len(LAYERS), -1), states.final) for states in pair] for pair in pairs]
    return [torch.cat([row_errors(ours[n], theirs[n]) for ours, theirs in parts]) for n in range(len(LAYERS) + 1)]


def test_states_of_both_modes_are_as_near_to_fp32_as_transformers_own_bf16(monkeypatch, tmp_path):
    target = target_of(os.environ.get("SMOLLM", SMOLLM))
    launch = LaunchSettings(python=str(Path(__file__).parent / "rig" / "python"), args=FLAGS)
    server = LaunchedSGLang(
        target, launch, [*capture_flags(capture_ids(target, LAYERS)), *launch_flags(launch)], tmp_path
    )
    monkeypatch.setenv("SGLANG_API_KEY", server.api_key)
    engine = SGLangEngine(target, EngineSettings(kind="sglang", urls=[server.url], spool=str(server.spool)), LAYERS)
    rng = np.random.default_rng(0)
    # Requests end at many different steps, so most batches are padded up to a graph's size.
    asked = [GenerationRequest(str(n), rng.integers(100, 5000, 5 + 7 * n), 1 + 37 * n % 200) for n in range(50)]
    try:
        server.ensure_running()
        info = httpx.get(
            f"{server.url}/server_info", headers={"Authorization": f"Bearer {server.api_key}"}, trust_env=False
        )
        assert (info.json()["disable_overlap_schedule"], info.json()["chunked_prefill_size"]) == (False, 256)
        in_one_pass = [answer.states for answer in engine.generate([asked], Sampling(temperature=1), layers=LAYERS)]
        again = [ExtractionRequest(s.sample_id, s.token_ids.numpy(), s.prompt_length) for s in in_one_pass]
        in_second_pass = list(engine.extract([again], LAYERS))
    finally:
        engine.release()
        server.stop()
    assert any("Decode batch" in line and "cuda graph: True" in line for line in server.log.read_text().splitlines())

    in_bf16 = list(TransformersEngine(target, EngineSettings(), torch.device("cuda")).extract([again], LAYERS))
    monkeypatch.setattr("draftmill.engines.embedded.compute_dtype", lambda device: torch.float32)
    exact = list(TransformersEngine(target, EngineSettings(), torch.device("cuda")).extract([again], LAYERS))
    assert exact[0].aux.dtype == torch.float32
    rounding = errors_by_part(in_bf16, exact)
    for mode, captured in {"one pass": in_one_pass, "second pass": in_second_pass}.items():
        for ours, theirs in zip(errors_by_part(captured, exact), rounding, strict=True):
            print(f"{mode}: a row is off by {ours.mean():.2%} ({ours.max():.1%} at most);", end=" ")
            print(f"in transformers by {theirs.mean():.2%} ({theirs.max():.1%})")
            assert ours.mean() < 1.5 * theirs.mean()
            assert ours.max() < max(0.2, 3 * theirs.max())  # Another position's row would be off by more.
