"""Drafters as the peers build, save and run them."""

import torch
from torch.nn import functional as F


def specforge_logits(peer, sample, steps, *, norm_output=False):
    """Of every row. SpecForge itself never feeds the normed state on."""
    rows = len(sample.aux)
    mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
    ids, cache = F.pad(sample.token_ids, (0, steps)), [[], []]
    state = peer.project_hidden_states(sample.aux[None])
    for step in range(steps):
        tokens = peer.embed_input_ids(ids[None, step + 1 : step + 1 + rows])
        state = peer.backbone(tokens, state, cache, mask, torch.arange(rows)[None])
        yield peer.compute_logits(state)[0]
        if norm_output:
            state = peer.norm(state)


def speculators_logits(peer, sample, steps):
    """Of every row, through its own unroll."""
    seen = []
    with peer.lm_head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits[0])):
        ids = sample.token_ids[None, 1:]
        peer(sample.aux[None], ids, torch.zeros_like(ids), ttt_steps=steps)
    return seen


@torch.no_grad()
def scramble(peer):
    """Sharp attention and uneven norms, so that any difference in the maths shows."""
    torch.manual_seed(0)
    for name, weight in peer.named_parameters():
        if "embed_tokens" not in name:
            weight.uniform_(0.5, 1.5) if weight.dim() == 1 else weight.normal_(0, 1.5 * weight.shape[1] ** -0.5)
    return peer
