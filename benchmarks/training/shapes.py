"""Drafters of real shapes with random weights, and random samples for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftmill.drafters.block.config import BlockConfig
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.training import Eagle3Trainable
from draftmill.store.states import SampleStates
from draftmill.training.trainer import Schedule, Trainer

SHAPES = {  # hidden, MLP, heads, KV heads, vocabulary, draft vocabulary
    "llama8b": (4096, 14336, 32, 8, 128256, 32000),
    "qwen8b": (4096, 12288, 32, 8, 151936, 32000),
    "kimi": (7168, 18432, 64, 64, 163840, 32000),
    "kimi-full": (7168, 18432, 64, 64, 163840, 163840),
    "tiny": (256, 512, 2, 1, 1008, 512),
}
UNROLL_STEPS = 4
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Lengths(NamedTuple):
    samples: int
    tokens: int
    prompt: int


def config_of(shape: str) -> Eagle3Config:
    hidden, mlp, heads, kv_heads, vocabulary, draft_vocabulary = SHAPES[shape]
    return Eagle3Config(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=128,
        vocab_size=vocabulary,
        draft_vocab_size=draft_vocabulary,
        context_length=65536,
        norm_eps=1e-6,
        rope={"rope_type": "default", "rope_theta": 10000.0},
        layers=[2, 16, 29],
        fc_norm=True,
        norm_output=True,
    )


def normal(*size: int) -> Tensor:
    return torch.randn(size, device=DEVICE, dtype=torch.bfloat16)


def frozen_weights(config: Eagle3Config) -> tuple[Tensor, Tensor]:
    """The target's embedding, on the host, and its head at the draft vocabulary."""
    hidden = config.hidden_size
    return (0.02 * normal(config.vocab_size, hidden)).cpu(), 0.02 * normal(config.draft_vocab_size, hidden)


def new_trainer(config: Eagle3Config, head: Tensor, steps: int, *, fp8: bool, sampled_unroll: bool = False) -> Trainer:
    with DEVICE:
        model = Eagle3Model(config)
    model.lm_head.weight.data.copy_(head)
    schedule = Schedule(0.6 / config.hidden_size, 0.05, steps)
    no_embedding = torch.empty(0)  # The benchmarks pack their own batches.
    trainable = Eagle3Trainable(model, no_embedding, head, UNROLL_STEPS, DEVICE, fp8=fp8, sampled_unroll=sampled_unroll)
    return Trainer(trainable, schedule, "adamw", 0)


def random_sample(config: Eagle3Config | BlockConfig, prompt: int, tokens: int, name: str = "") -> SampleStates:
    aux, final = (
        normal(tokens - 1, len(config.layers) * config.hidden_size),
        normal(tokens - prompt, config.hidden_size),
    )
    return SampleStates(name, prompt, torch.randint(config.vocab_size, (tokens,)), aux.cpu(), final.cpu())
