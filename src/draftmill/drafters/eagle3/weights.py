"""The model's matrices as the unroll multiplies by them, and one buffer for all gradients."""

import torch
from torch import Tensor, nn

from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.nn.working import Projections


class WorkingWeights(Projections):
    def __init__(self, model: Eagle3Model, dtype: torch.dtype, *, fp8: bool = False) -> None:
        super().__init__(model, dtype, fp8=fp8)
        self.model = model
        layer, hidden = model.midlayer, model.config.hidden_size
        attention, mlp = layer.self_attn, layer.mlp
        add = self.add

        # Raw states have outliers that one scale can't span.
        fc_gains = [gain for norm in (model.input_norm, model.fc_norm) if norm for gain in norm.parameters()]
        self.fc = add(model.fc, gains=fc_gains, allow_fp8=bool(fc_gains))
        of_token, of_state, token_gain = slice(hidden), slice(hidden, None), [layer.input_layernorm.weight]
        self.token_q = add(*attention.to_query, columns=of_token, gains=token_gain)
        self.token_kv = add(*attention.to_key_and_value, columns=of_token, gains=token_gain)
        self.state_q = add(*attention.to_query, columns=of_state)
        self.state_kv = add(*attention.to_key_and_value, columns=of_state)
        self._inner = {matrix: add(matrix) for matrix in attention.inner}
        self.attention_out = add(attention.o_proj)
        self.gate_up = add(mlp.gate_proj, mlp.up_proj)
        self.down = add(mlp.down_proj)
        self.head = add(model.lm_head)

    def multiply(self, matrix: nn.Linear, x: Tensor) -> Tensor:
        """By one of the attention's inner matrices."""
        return self._inner[matrix](x)
