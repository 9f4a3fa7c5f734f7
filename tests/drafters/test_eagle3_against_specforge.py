"""Our logits against SpecForge's, which gets our weights and config as they are exported."""

import pytest
import safetensors.torch
import torch
from transformers import LlamaConfig

from draftmill.drafters.eagle3 import formats as sglang_format
from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.model import WorkingWeights, unroll
from tests.support import peers
from tests.support.eagle3 import random_drafter, random_sample

STEPS = 4
SCALED = {"rope_theta": 10_000.0, "factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0, **SCALED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}


def specforge_logits(model, embedding, sample):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    fields = sglang_format.sglang_config(model.config, [0, 1, 2], "float32")
    # SpecForge's `norm_output` only switches the norm before the head, which SGLang always applies.
    peer = LlamaForCausalLMEagle3(LlamaConfig.from_dict(fields | {"norm_output": True}), attention_backend="sdpa")
    weights = safetensors.torch.load(sglang_format.sglang_weights(model.state_dict(), "float32"))
    peer.load_state_dict(weights | {"embed_tokens.weight": embedding}, strict=True)

    return peers.specforge_logits(peer, sample, STEPS, norm_output=model.config.norm_output)


@pytest.mark.filterwarnings("ignore:flash_attn is not found")
@pytest.mark.parametrize(
    "changes",
    [{"fc_norm": False, "norm_output": False}, {}, {"rope": YARN}, {"rope": LLAMA3}],
    ids=["eagle3", "eagle3.1", "yarn", "llama3"],
)
@torch.no_grad()
def test_logits_match_over_four_steps(changes):
    model, embedding, _ = random_drafter(**changes)
    samples = [random_sample(model.config, 6, 11, seed=1), random_sample(model.config, 40, 30, seed=2)]
    batch = pack(samples, embedding, torch.device("cpu"))
    weights = WorkingWeights(model, torch.float32)
    ours = [weights.head(x).split(batch.packing.supervised_counts) for x in unroll(weights, batch, STEPS)]

    for index, sample in enumerate(samples):
        for step, theirs in enumerate(specforge_logits(model, embedding, sample)):
            expected = theirs[sample.prompt_length - 1 : len(sample.token_ids) - 2 - step]
            assert len(expected) > 5
            torch.testing.assert_close(ours[step][index][: len(expected)], expected, atol=1e-4, rtol=0)
