"""The drafter's one layer over working weights, less the softmax, which training and drafting each do their own way."""

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.heads import RMSNorm, Rope
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.nn.swiglu import gated


class Layer:
    def __init__(self, weights: WorkingWeights) -> None:
        self.weights, self.model, self._config = weights, weights.model, weights.model.config
        self._attention = self.model.midlayer.self_attn

    def norm(self, x: Tensor, module: RMSNorm | None = None) -> Tensor:
        """Without a module, the gain is folded into the projection that follows."""
        return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype) if module else None, self._config.norm_eps)

    def fuse(self, aux: Tensor) -> Tensor:
        """[rows, 3 * hidden] -> [rows, hidden]"""
        if self._config.fc_norm:
            aux = self.norm(torch.unflatten(aux, 1, (-1, self._config.hidden_size))).flatten(1)
        return self.weights.fc(self.norm(aux) if self._config.norm_before_fc else aux)

    def normed_state(self, state: Tensor) -> Tensor:
        return self.norm(state, self.model.midlayer.hidden_norm)

    def queries(self, token_q: Tensor, normed: Tensor, rope: Rope) -> Tensor:
        return self._attention.queries(token_q, self.weights.state_q(normed), rope, self.weights.multiply)

    def keys_and_values(self, token_kv: Tensor, normed: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        return self._attention.keys_and_values(token_kv, self.weights.state_kv(normed), rope, self.weights.multiply)

    def finish(self, state: Tensor, normed: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """From the attention's output [rows, heads, width] to the next step's state, and the head's input."""
        weights, config = self.weights, self._config
        values = attended[..., : config.head_dim] if config.mla else attended
        state = (normed if config.norm_before_residual else state) + weights.attention_out(values.flatten(1))
        mlp_input = self.norm(state, self.model.midlayer.post_attention_layernorm)
        state = state + weights.down(gated(weights.gate_up(mlp_input)))
        head_input = self.norm(state, self.model.norm)
        return head_input if config.norm_output else state, head_input
