"""Each family that the rig can run: its captured states against transformers', and its drafter through the gate."""

import pytest

from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import RecipeError
from draftmill.recipe import EngineSettings
from tests.sglang.support import PYTHON
from tests.sglang.test_capture import assert_equal_states
from tests.support.families import save_family

pytestmark = pytest.mark.sglang

# The rig has no kernels for linear attention (Qwen3-Next, Qwen3.5) or for an indexer (DeepSeek V3.2, GLM-5).
MODEL_FILES = {
    "gpt-oss": "gpt_oss",
    "glm4-moe": "glm4_moe",
    "glm4-moe-lite": "glm4_moe_lite",
    "qwen3-vl": "qwen3_vl",
    "ministral3": "ministral3",
    "gemma3-text": "gemma3_causal",
    "gemma4-text": "gemma4_causal",
    "llama4-text": "llama4",
    "phi3": "llama",
    "minimax-m2": "minimax_m2",
}


@pytest.mark.parametrize("name", MODEL_FILES)
def test_states_equal_transformers_and_the_drafter_passes_the_gate(project, monkeypatch, name):
    monkeypatch.setenv("RIG_MODEL_FILES", MODEL_FILES[name])
    project.write_prompts("sums", 100)
    keys = "training.epochs=4", "extraction.shard_mb=1", "generation.shard_rows=64", "evaluation.max_served_gap=0.01"
    stages = project.stages(f"target.model={save_family(project.folder / 'model', name)}", *keys)
    layers = stages.corpus().layers
    launch = {"python": PYTHON, "args": "--chunked-prefill-size 32", "startup_minutes": 2}
    engine = SGLangEngine(stages.target, EngineSettings(kind="sglang", launch=launch, concurrency=8), layers)
    try:
        assert_equal_states(engine, stages.target, layers)
        served = stages.evaluate(engine)["served"]
    finally:
        engine.release()
    assert served["identical_outputs"] == served["samples"] >= 16
    assert served["tau"] > 1.2
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.01)


def test_a_wrong_statement_of_the_numbering_stops_the_run_before_extraction(project):
    def extract_with(numbering):
        stages = project.stages(f"target.layer_numbering={numbering}")
        stages.generate()
        stages.engine = SGLangEngine(stages.target, EngineSettings(kind="sglang", launch={"python": PYTHON}), [2, 4, 5])
        try:
            return stages.validate()
        finally:
            stages.engine.release()

    with pytest.raises(RecipeError, match="with inputs, SGLang's layer 2 is transformers' layer 3; set it to outputs"):
        extract_with("inputs")
    assert not list(project.store.rglob("*.pt"))
    assert extract_with("outputs").manifest.stats["numbering_confirmed"] is True
