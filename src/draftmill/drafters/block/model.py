"""The drafter's weights, under the names that SGLang and vLLM load.

The embedding and the head are not here: they are the target's, frozen, and an engine shares them.
"""

import torch
from torch import Tensor, nn

from draftmill.drafters.block.config import DFLASH2, DSPARK, BlockConfig
from draftmill.nn.rope import Rope, rotary_embedding
from draftmill.nn.swiglu import SwiGLUWeights

_TABLE_SIZE = 0.02
_BRANCH_SIZE = 0.3
"""Layers start out writing little, so that they don't drown the embedding or what is fitted."""


class Attention(nn.Module):
    """Qwen3's, whatever the target."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(hidden, config.num_heads * width, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(hidden, config.num_kv_heads * width, bias=False) for _ in range(2))
        self.o_proj = nn.Linear(config.num_heads * width, hidden, bias=False)
        self.q_norm, self.k_norm = (nn.RMSNorm(width, config.norm_eps) for _ in range(2))


class Convolution(nn.Module):
    """DFlash2's two filters along a block: side 0 on a sublayer's input, and side 1 on its output."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        hidden, taps = config.hidden_size, config.conv_taps
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * taps * hidden // config.conv_group, bias=False)


class DecoderLayer(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SwiGLUWeights(config.hidden_size, config.intermediate_size)
        self.attention_conv = Convolution(config) if config.conv_taps else None
        self.mlp_conv = Convolution(config) if config.conv_taps else None


class MarkovHead(nn.Module):
    """DSpark adds `markov_w2(markov_w1[previous token])` to the logits."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.rank)
        self.markov_w2 = nn.Linear(config.rank, config.draft_vocab_size or config.vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """DSpark's logit of the chance that a draft is accepted."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.proj = nn.Linear(config.confidence_inputs, 1)


class CandidateSelector(nn.Module):
    """DFlash2 adds `<predecessor[previous token] * hidden_projection(state), successor[token]>` to the likeliest."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.rank))
        self.hidden_projection = nn.Linear(config.hidden_size, config.rank, bias=False)


class BlockModel(nn.Module):
    # No engine knows of these buffers. An export folds them into its weights and its config.
    aux_scale: Tensor  # [layers * hidden]: it evens out the channels, so that an optimizer's step suits them all
    mask_token: Tensor  # []
    vocabulary: Tensor  # [draft vocabulary]: rising target ids

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.layers) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.markov_head = MarkovHead(config) if config.kind == DSPARK else None
        self.confidence_head = ConfidenceHead(config) if config.confidence_inputs else None
        self.candidate_selector = CandidateSelector(config) if config.kind == DFLASH2 else None
        self.register_buffer("aux_scale", torch.ones(self.fc.in_features))
        self.register_buffer("mask_token", torch.tensor(config.mask_token_id or 0))
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size or config.vocab_size))
        self.rotary = rotary_embedding(config.rope, config.head_dim, config.context_length)

    @property
    def decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.layers if isinstance(layer, DecoderLayer)]

    @torch.no_grad()
    def initialise(self, mask_token: int, seed: int) -> None:
        """Draws the backbone at random. Convolutions start as the identity, and the heads add nothing yet."""
        generator = torch.Generator().manual_seed(seed)
        self.mask_token.fill_(mask_token)
        for linear in (module for module in self.modules() if isinstance(module, nn.Linear)):
            linear.weight.uniform_(-1, 1, generator=generator).mul_(linear.in_features**-0.5)
        for layer in self.decoder_layers:
            layer.self_attn.o_proj.weight.mul_(_BRANCH_SIZE)
            layer.mlp.down_proj.weight.mul_(_BRANCH_SIZE)
        for convolution in (module for module in self.modules() if isinstance(module, Convolution)):
            convolution.base_kernel[:, 0] = 1
            convolution.kernel_projection.weight.zero_()
        if self.markov_head:
            self.markov_head.markov_w1.weight.zero_()
        if self.confidence_head:
            self.confidence_head.proj.weight.zero_()
            self.confidence_head.proj.bias.zero_()
        if self.candidate_selector:
            self.candidate_selector.predecessor_codebook.normal_(0, _TABLE_SIZE, generator=generator)

    def draft_ids(self, target_ids: Tensor) -> Tensor:
        """Gives -1 for a token that the drafter can't draft."""
        places = torch.searchsorted(self.vocabulary, target_ids).clamp(max=len(self.vocabulary) - 1)
        return places.where(self.vocabulary[places] == target_ids, -1)

    def rope_tables(self, positions: Tensor) -> Rope:
        cos, sin = self.rotary(self.aux_scale, positions[None])
        return cos[0].contiguous(), sin[0].contiguous()
