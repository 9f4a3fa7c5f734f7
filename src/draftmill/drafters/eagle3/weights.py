"""The model's matrices as the unroll multiplies by them, and one buffer for all gradients."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from draftmill.drafters.eagle3.fp8 import ALIGNMENT
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.projection import Fp8Projection, Projection


class WorkingWeights:
    def __init__(self, model: Eagle3Model, dtype: torch.dtype, *, fp8: bool = False) -> None:
        self.model = model
        self._all: list[Projection] = []
        layer, hidden = model.midlayer, model.config.hidden_size
        attention, mlp = layer.self_attn, layer.mlp

        def add(
            *parts: nn.Linear, columns: slice = slice(None), gains: Sequence[Tensor] = (), narrow: bool = fp8
        ) -> Projection:
            aligned = all(size % ALIGNMENT == 0 for part in parts for size in part.weight[:, columns].shape)
            kind = Fp8Projection if narrow and aligned else Projection
            self._all.append(kind([part.weight for part in parts], dtype, columns, gains))
            return self._all[-1]

        # Raw states have outliers that one scale can't span.
        fc_gains = [gain for norm in (model.input_norm, model.fc_norm) if norm for gain in norm.parameters()]
        self.fc = add(model.fc, gains=fc_gains, narrow=fp8 and bool(fc_gains))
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

    def allocate_gradients(self) -> Tensor:
        """Each parameter's gradient becomes a view of the result, which ranks can then sum in one call.

        Parameters that a projection stacks are neighbours in the model, so their gradients are one matrix too.
        """
        parameters: list[Tensor] = list(self.model.parameters())
        starts = dict(zip(parameters, accumulate((p.numel() for p in parameters), initial=0), strict=False))
        flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))

        def view(parts: Sequence[Tensor]) -> Tensor:
            return flat[starts[parts[0]] : starts[parts[-1]] + parts[-1].numel()].view(-1, *parts[0].shape[1:])

        for parameter in parameters:
            parameter.grad = view([parameter])
        for projection in self._all:
            projection.gradient = view(projection.parts)[:, projection.columns]
        return flat

    def unfold_gradients(self) -> None:
        for projection in self._all:
            projection.unfold_gradient()

    def refresh(self) -> None:
        for projection in self._all:
            projection.refresh()
