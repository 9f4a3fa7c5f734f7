"""The model's matrices as the unroll multiplies by them, and one buffer for all gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.nn.fp8 import ALIGNMENT
from draftmill.nn.gradients import allocate_flat_gradients
from draftmill.nn.projection import Fp8Projection, Projection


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
        """Makes each parameter's gradient, and each projection's, a view of the result.

        Parameters that a projection stacks are neighbours in the model, so their gradients are one matrix too.
        """
        flat = allocate_flat_gradients(self.model)
        for projection in self._all:
            first = projection.parts[0].grad
            assert first is not None
            stacked = flat[first.storage_offset() :][: sum(part.numel() for part in projection.parts)]
            projection.gradient = stacked.view(-1, first.shape[1])[:, projection.columns]
        return flat

    def unfold_gradients(self) -> None:
        for projection in self._all:
            projection.unfold_gradient()

    def refresh(self) -> None:
        for projection in self._all:
            projection.refresh()
