"""From samples on the host to one tensor on the training device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftmill.store.codecs import dequantized


def joined(parts: Sequence[Tensor], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Only from pinned memory does a copy to the GPU leave it free to compute. Quantized rows are decoded there."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    on_host = torch.empty(shape, dtype=parts[0].dtype, pin_memory=device.type == "cuda")
    return dequantized(torch.cat([*parts], out=on_host).to(device, non_blocking=True)).to(dtype)
