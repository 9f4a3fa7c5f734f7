"""The MLA drafter, and YaRN past its original context, through the serving gate."""

import pytest
from transformers import LlamaConfig

from draftmill.drafters.stored import load_exported
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.recipe import EngineSettings
from tests.sglang.support import PYTHON
from tests.support.models import TINY, TINY_DEEPSEEK, save_tiny_model

pytestmark = pytest.mark.sglang

ORIGINAL_CONTEXT = 16
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}


@pytest.mark.parametrize("attention", [pytest.param("llama", marks=pytest.mark.thorough), "mla"])
def test_it_is_served_at_the_offline_tau(project, attention):
    if attention == "mla":
        rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
        config = type(TINY_DEEPSEEK).from_dict(TINY_DEEPSEEK.to_dict() | {"rope_parameters": rope})
    else:
        config = LlamaConfig(**TINY, rope_parameters=YARN)
    project.write_prompts("sums", 160)
    keys = "training.epochs=6", "extraction.shard_mb=1", "generation.shard_rows=64", "evaluation.max_served_gap=0.005"
    model = save_tiny_model(project.folder / "model", config)
    stages = project.stages(f"target.model={model}", f"training.attention={attention}", *keys)
    sample_set = stages.sample_set()
    assert min(sample.prompt_tokens for side in sample_set.split(0.2) for sample in side) > ORIGINAL_CONTEXT
    config = load_exported(stages.drafter.family, stages.export(), stages.target).config
    assert (config.rope["rope_type"], bool(config.mla)) == ("yarn", attention == "mla")

    engine = SGLangEngine(stages.target, EngineSettings(kind="sglang", launch={"python": PYTHON}), sample_set.layers)
    served = stages.evaluate(engine)["served"]
    assert served["identical_outputs"] == served["samples"] >= 24
    assert served["tau"] > 1.4
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.005)
