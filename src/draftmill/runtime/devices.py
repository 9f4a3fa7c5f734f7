"""Where tensors are computed, and in which precision."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import distributed
from torch.nn.attention import SDPBackend

KERNELS_FOR_VARYING_SHAPES = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""These attention kernels leave out cuDNN's, since it builds a plan for each new shape."""

_guard: ContextVar[Callable[[], None] | None] = ContextVar("device_guard", default=None)


@contextmanager
def guarded_by(wait_for_a_turn: Callable[[], None]) -> Iterator[None]:
    token = _guard.set(wait_for_a_turn)
    try:
        yield
    finally:
        _guard.reset(token)


def claim_device() -> None:
    """Call this before a model goes onto this host's devices. Under a guard, it waits until they are this run's."""
    if wait_for_a_turn := _guard.get():
        wait_for_a_turn()


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def has_fp8(device: torch.device) -> bool:
    """A CPU emulates it."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def has_room(size: int, device: torch.device) -> bool:
    """Tells whether a GPU could keep that many bytes at hand with ease, beside work that needs far more."""
    return device.type == "cuda" and 5 * size < torch.cuda.mem_get_info(device)[0]


def rank_and_ranks() -> tuple[int, int]:
    """A process that trains alone is the first of one."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def release_memory() -> None:
    """Hand back the GPU memory that nothing here uses any more, for another process to take."""
    if torch.cuda.is_initialized():  # A collection takes up to a second.
        gc.collect()
        torch.cuda.empty_cache()
