"""The drafter's weights, under the names that SGLang loads, and the pieces of one step.

The embedding is not here: it is the target's, frozen, and SGLang shares it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftmill.drafters.eagle3.config import Eagle3Config


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Llama's half-split rope on [rows, heads, head_dim]."""
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


class RMSNorm(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        # The input is [norm(embedding), norm(state)].
        self.q_proj = nn.Linear(2 * config.hidden_size, config.num_heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * config.hidden_size, config.num_kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * config.hidden_size, config.num_kv_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_heads * config.head_dim, config.hidden_size, bias=False)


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
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = SwiGLU(config)


class Eagle3Model(nn.Module):
    d2t: Tensor  # [draft vocabulary]: offsets, so draft id i is target id i + d2t[i]
    t2d: Tensor  # [vocabulary]: whether a target id is in the draft vocabulary

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        self.fc_norm = nn.ModuleList(RMSNorm(config) for _ in config.layers) if config.fc_norm else None
        self.fc = nn.Linear(len(config.layers) * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = DecoderLayer(config)
        self.norm = RMSNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)
        self.rotary = LlamaRotaryEmbedding(
            LlamaConfig.from_dict(
                {
                    "head_dim": config.head_dim,
                    "max_position_embeddings": config.context_length,
                    "rope_parameters": dict(config.rope),
                }
            )
        )

    @torch.no_grad()
    def initialise(self, vocabulary: Tensor, teacher_head: Tensor, seed: int) -> None:
        """`vocabulary` is the rising target ids to draft from. `teacher_head` is their rows of the target's head."""
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                bound = module.in_features**-0.5
                module.weight.uniform_(-bound, bound, generator=generator)
        self.lm_head.weight.copy_(teacher_head)
        self.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        self.t2d.fill_(False)[vocabulary] = True

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids + self.d2t[draft_ids]

    def fuse(self, aux: Tensor) -> Tensor:
        """[rows, 3 * hidden] -> [rows, hidden]"""
        if self.fc_norm is not None:
            parts = aux.chunk(len(self.fc_norm), dim=-1)
            aux = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=-1)
        state: Tensor = self.fc(aux)
        return state

    def heads(self, projected: Tensor) -> Tensor:
        """[rows, heads * head_dim] -> [rows, heads, head_dim]"""
        return torch.unflatten(projected, -1, (-1, self.config.head_dim))

    def rope_tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines in fp32, [rows, head_dim]."""
        cos, sin = self.rotary(self.norm.weight, positions[None])
        return cos[0].contiguous(), sin[0].contiguous()

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotated(x, *self.rope_tables(positions)).to(x.dtype)

    def finish_step(self, state: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """From the attention's output [rows, heads, head_dim] to the next step's state, and the head's input."""
        layer = self.midlayer
        state = state + layer.self_attn.o_proj(attended.flatten(-2))
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        normed = self.norm(state)
        return normed if self.config.norm_output else state, normed
