"""Learning from a trial what vLLM's states are: its final one lacks the norm, and its files name no layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from draftmill.engines.server.checks import TRIAL_EXTRACTION
from draftmill.engines.server.host import weight_bytes
from draftmill.errors import EngineError
from draftmill.store.states import SampleStates
from draftmill.target import Target
from draftmill.target.weights import capped, read_final_norm, read_head

_LOGIT_ROUNDING = 0.25
_LOGIT_SHARE = 0.1
"""The likeliest tokens' logits may be off by the first, and by the second as a share of their spread."""
_MAX_STATE_ERROR = 0.2
_MEMORY_PER_STORED_BYTE = 5
"""A bf16 model doubles in fp32, and is to leave half of the free memory."""


@dataclass(frozen=True)
class FinalNorm:
    factor: Tensor
    eps: float

    def __call__(self, states: Tensor) -> Tensor:
        wide = states.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.factor).to(states.dtype)


def find_final_norm(url: str, target: Target, last_state: Tensor, logprobs: Mapping[int, float]) -> FinalNorm:
    """Gives the norm with which the target's head turns a state into the logprobs that the server gave for it."""
    weight = read_final_norm(target, may_download=True)
    if weight is None:
        raise EngineError(
            f"vLLM's final state needs the target's final norm, and {target.model} has none by a known name"
        )
    rows = read_head(target)[list(logprobs)].float()
    theirs = torch.tensor(list(logprobs.values()))

    def error_of(norm: FinalNorm) -> float:
        ours = capped(rows @ norm(last_state).float(), target.shape.logit_cap)
        return (ours - theirs).std().item()  # Logits and logprobs differ by a constant.

    norms = [FinalNorm(weight.float() + offset, target.shape.norm_eps) for offset in target.family.norm_offsets]
    best = min(norms, key=error_of)
    if not error_of(best) <= _LOGIT_ROUNDING + _LOGIT_SHARE * theirs.std().item():
        raise EngineError(
            f"the last state that {url} saves does not give its own logprobs, after the norm and the head of "
            f"{target.model}. Either its last layer id is not {target.shape.num_layers}, or it has other weights, or "
            "this class ends in another way than an RMS norm; in that case, extract with sglang or transformers"
        )
    return best


def can_run_here(target: Target) -> bool:
    return (
        not target.quantization and _MEMORY_PER_STORED_BYTE * weight_bytes(target) < psutil.virtual_memory().available
    )


_trials: dict[str, Tensor] = {}
"""These are by the target's revision, since a server is checked again after each fault."""


@torch.no_grad()
def trial_states(target: Target) -> Tensor:
    """Gives each layer's input for the trial's tokens, from transformers on the CPU: [layers, tokens, hidden]."""
    from draftmill.engines.transformers_model import load_model  # Few runs come here, and the import takes seconds.

    if target.revision not in _trials:
        tokens = torch.tensor(TRIAL_EXTRACTION.token_ids[:-1], dtype=torch.long)
        output = load_model(target, torch.float32)(tokens[None], output_hidden_states=True, use_cache=False)
        _trials[target.revision] = torch.cat(output.hidden_states[:-1])
    return _trials[target.revision]


def layers_in(captured: SampleStates, expected: Tensor) -> Sequence[int | None]:
    """Names the layer that each of the trial's states is, or gives None for one that is like none of them."""
    layers = []
    for states in captured.aux.float().split(expected.shape[-1], dim=1):
        errors = ((expected - states).norm(dim=-1) / expected.norm(dim=-1)).median(dim=1).values
        layers.append(int(errors.argmin()) if errors.min() < _MAX_STATE_ERROR else None)
    return layers
