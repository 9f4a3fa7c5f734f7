"""Each family that the rig can run: its captured states against transformers', and its drafter through the gate."""

from contextlib import contextmanager

import pytest

from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import RecipeError
from draftmill.evaluation import serving_gate
from draftmill.recipe import EngineSettings
from tests.sglang.support import PYTHON
from tests.support.families import save_family
from tests.support.servers import assert_equal_states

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
    "llama4": "mllama4",
    "phi3": "llama",
    "minimax-m2": "minimax_m2",
}
IN_CI = ("gemma3-text",)
"""Each family takes a minute. This is the one whose states are not the usual ones."""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.thorough) for name in MODEL_FILES]
)
def test_states_equal_transformers_and_the_drafter_passes_the_gate(project, monkeypatch, name):
    monkeypatch.setenv("RIG_MODEL_FILES", MODEL_FILES[name])
    project.write_prompts("sums", 100)
    keys = "training.epochs=4", "extraction.shard_mb=1", "generation.shard_rows=64", "evaluation.max_served_gap=0.01"
    stages = project.stages(f"target.model={save_family(project.folder / 'model', name)}", *keys)
    layers = stages.sample_set().layers
    args = "--chunked-prefill-size 32 --speculative-draft-attention-backend torch_native"
    settings = EngineSettings(kind="sglang", launch={"python": PYTHON, "args": args, "startup_minutes": 5})
    compared, states_of = [], serving_gate.states_of

    def comparing_first(prompts, outputs, engine, layers):
        """On the gate's own server without a drafter, which saves a start."""
        compared.append(assert_equal_states(engine, stages.target, layers))
        return states_of(prompts, outputs, engine, layers)

    monkeypatch.setattr(serving_gate, "states_of", comparing_first)
    served = stages.evaluate(SGLangEngine(stages.target, settings, layers))["served"]
    assert len(compared) == 1
    assert served["identical_outputs"] == served["samples"] >= 16
    assert served["tau"] > 1.2
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.01)


@contextmanager
def stating(project, numbering):
    stages = project.stages(f"target.layer_numbering={numbering}")
    generations = stages.generate()
    stages.generate = lambda name="sums": generations
    stages.engine = SGLangEngine(stages.target, EngineSettings(kind="sglang", launch={"python": PYTHON}), [2, 4, 5])
    try:
        yield stages
    finally:
        stages.engine.release()


@pytest.mark.thorough
def test_a_stated_numbering_is_tested_before_extraction_or_else_in_the_second_pass(project):
    wrong = "with inputs, SGLang's layer 2 is transformers' layer 3; set it to outputs"
    with stating(project, "inputs") as s:
        with pytest.raises(RecipeError, match=wrong):
            s.extract()
        assert not list(project.store.rglob("*.pt"))
        s.extract_unchecked()
        with pytest.raises(RecipeError, match=wrong):
            s.validate()
    with stating(project, "outputs") as s:
        assert s.validate().manifest.stats["numbering_confirmed"] is True
