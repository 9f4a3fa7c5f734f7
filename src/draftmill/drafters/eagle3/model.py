"""The drafter's weights, under the names that SGLang loads.

The embedding is not here: it is the target's, frozen, and SGLang shares it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.heads import Attention, LatentAttention, RMSNorm, Rope
from draftmill.nn.rope import rotary_embedding


class SwiGLU(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.hidden_norm = RMSNorm(config)
        self.self_attn = LatentAttention(config) if config.mla else Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = SwiGLU(config)


class Eagle3Model(nn.Module):
    d2t: Tensor  # [draft vocabulary]: offsets, so draft id i is target id i + d2t[i]
    t2d: Tensor  # [vocabulary]: whether a target id is in the draft vocabulary

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        self.input_norm = RMSNorm(config, len(config.layers) * config.hidden_size) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(config) for _ in config.layers) if config.fc_norm else None
        self.fc = nn.Linear(len(config.layers) * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = DecoderLayer(config)
        self.norm = RMSNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)
        rotated = config.mla["qk_rope_head_dim"] if config.mla else config.head_dim
        self.rotary = rotary_embedding(config.rope, rotated, config.context_length)

    @torch.no_grad()
    def initialise(self, vocabulary: Tensor, teacher_head: Tensor | None, seed: int) -> None:
        """`vocabulary` is the rising target ids to draft from. `teacher_head` is the target's head at those."""
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                bound = module.in_features**-0.5
                module.weight.uniform_(-bound, bound, generator=generator)
        if teacher_head is not None:
            self.lm_head.weight.copy_(teacher_head)
        self.set_vocabulary(vocabulary)

    def set_vocabulary(self, vocabulary: Tensor) -> None:
        self.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        self.t2d.fill_(False)[vocabulary] = True

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids + self.d2t[draft_ids]

    def rope_tables(self, positions: Tensor) -> Rope:
        """In fp32."""
        cos, sin = self.rotary(self.norm.weight, positions[None])
        return cos[0].contiguous(), sin[0].contiguous()
