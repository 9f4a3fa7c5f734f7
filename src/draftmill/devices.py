"""Where tensors are computed, and in which precision."""

import gc

import torch


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    """Matrix products in `compute_dtype`, over fp32 master weights."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def release_memory() -> None:
    """Hand back the GPU memory that nothing here uses any more, for another process to take."""
    gc.collect()
    torch.cuda.empty_cache()
