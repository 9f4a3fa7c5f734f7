"""SpecForge's and speculators' own training losses, on a batch of ours. Both keep their weights in bf16."""

import sys
from collections.abc import Callable
from unittest.mock import MagicMock

import torch
from shapes import DEVICE, UNROLL_STEPS, normal
from torch import Tensor, nn
from transformers import LlamaConfig

from draftmill.drafters.eagle3.config import Eagle3Config

Peer = tuple[nn.Module, Callable[[], Tensor]]

# The peers import these, and a training step calls none of them.
_UNUSED = ["yunchang", "yunchang.comm", "yunchang.globals", "yunchang.kernels", "hs_connectors", "datasets"]
_UNUSED += ["openai", "openai.types", "openai.types.chat", "openai.types.completion"]


def stub_unused_imports() -> None:
    for module in _UNUSED:
        sys.modules.setdefault(module, MagicMock(__spec__=MagicMock()))


def peer_loss(name: str, config: Eagle3Config, supervised: Tensor) -> Peer:
    """`supervised` is [samples, tokens], and may be changed in place afterwards."""
    samples, tokens = supervised.shape
    stub_unused_imports()
    llama = LlamaConfig.from_dict(
        {
            "hidden_size": config.hidden_size,
            "intermediate_size": config.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": config.num_heads,
            "num_key_value_heads": config.num_kv_heads,
            "head_dim": config.head_dim,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": 4 * tokens,
            "pad_token_id": 0,
        }
    )
    ids = torch.randint(config.vocab_size, (samples, tokens), device=DEVICE)
    aux, final = normal(samples, tokens, 3 * config.hidden_size), normal(samples, tokens, config.hidden_size)
    return {"specforge": _specforge, "speculators": _speculators}[name](config, llama, ids, aux, final, supervised)


def _specforge(
    config: Eagle3Config, llama: LlamaConfig, ids: Tensor, aux: Tensor, final: Tensor, supervised: Tensor
) -> Peer:
    from specforge.algorithms.eagle3.model import OnlineEagle3Model
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    llama.draft_vocab_size = config.draft_vocab_size
    with DEVICE:
        layer = LlamaForCausalLMEagle3(llama, attention_backend="flex_attention").to(DEVICE, torch.bfloat16)
    layer.freeze_embedding()
    layer.t2d.copy_(torch.arange(config.vocab_size) < config.draft_vocab_size)
    unrolled = OnlineEagle3Model(layer, length=UNROLL_STEPS, attention_backend="flex_attention")
    # It leaves out a row whose teacher prefers a token outside the draft vocabulary, so those are made unlikely.
    whole_head = (
        0.02 * normal(config.vocab_size, config.hidden_size) * torch.where(layer.t2d, 1.0, 0.5)[:, None].bfloat16()
    )
    attended = torch.ones_like(ids)

    def loss() -> Tensor:
        by_step = unrolled(ids, attended, final @ whole_head.T, supervised.long()[..., None], aux)[0]
        return torch.stack([each * 0.8**step for step, each in enumerate(by_step)]).sum()

    return unrolled, loss


def _speculators(
    config: Eagle3Config, llama: LlamaConfig, ids: Tensor, aux: Tensor, final: Tensor, supervised: Tensor
) -> Peer:
    """It compiles itself, and freezes the draft head. Its fused loss does not compile on torch 2.11."""
    from speculators.losses import resolve_loss_config
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    settings = Eagle3SpeculatorConfig(transformer_layer_config=llama, draft_vocab_size=config.draft_vocab_size)
    with DEVICE:
        model = Eagle3DraftModel(settings).to(DEVICE, torch.bfloat16)
    for weight in model.parameters():
        weight.data.copy_(0.02 * normal(*weight.shape) if weight.dim() > 1 else 1)
    row, column = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in ids.shape), indexing="ij")
    packed = [tensor.flatten(0, 1)[None] for tensor in (aux, ids, row, supervised, column + 1, final)]
    objective = resolve_loss_config("kl_div", "eager")
    return model, lambda: model(*packed, ttt_steps=UNROLL_STEPS, ttt_step_loss_decay=0.8, loss_config=objective)[1]
