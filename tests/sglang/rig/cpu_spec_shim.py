"""EAGLE3 on a CPU without sgl_kernel. Chains only (--speculative-eagle-topk 1).

SGLang's own checkpoint loader, draft model and verify loop run. Only these index kernels and the glue are ours.
"""

import copy
import os
import types

import sgl_kernel
import torch
from cpu_kernels import kernel

# The MLA drafter calls this as it takes the target's embedding, whatever the device. A CPU has nothing to wait for.
torch.cuda.synchronize = lambda device=None: None


@kernel
def assign_draft_cache_locs_contiguous_cpu(reqs, table, lens, out, _, topk, steps):
    sgl_kernel.assign_extend_cache_locs_cpu(reqs, table, lens, lens + topk * steps, out, _)


@kernel
def copy_all_layer_kv_cache_cpu(ptrs, strides, dst, src, *_):
    assert torch.equal(dst, src), "chains never move KV; only the start-up warm-up calls this"


@kernel
def fill_bonus_tokens_cpu(tokens, lens, out, stride):
    out[:] = tokens.flatten()[torch.arange(len(lens)) * stride + lens - 1]


@kernel
def build_tree_kernel_efficient_cpu(
    parents, selected, lens, mask, positions, index, nxt, sibling, topk, steps, n, mode
):
    assert topk == 1, "the CPU shim does chains only"
    positions[:] = (lens[:, None] + torch.arange(n)).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    nxt[:, :-1] = torch.arange(1, n)


@kernel
def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    for b, (cand, want) in enumerate(zip(candidates, target_predict, strict=True)):
        k = int((cand[1:] == want[:-1]).cumprod(0).sum())
        rows = retrive_index[b, : k + 1]
        predicts[rows] = want[: k + 1].to(predicts.dtype)
        accept_index[b, : k + 1] = rows
        accept_token_num[b] = k


# After the kernels, which these modules bind as they are imported.
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Native  # noqa: E402
from sglang.srt.layers.sampler import top_p_normalize_probs_torch  # noqa: E402
from sglang.srt.speculative import eagle_utils  # noqa: E402
from sglang.srt.speculative.draft_utils import DraftBackendFactory  # noqa: E402


def sample_chains(target_probs, uniform_samples, uniform_samples_for_final_sampling, **indices):
    """Draws the target's token at each place of the chain. A draft is accepted while it equals the draw."""
    drawn = torch.multinomial(target_probs.flatten(0, 1), 1).view(target_probs.shape[:2])
    sgl_kernel.verify_tree_greedy_cpu(target_predict=drawn, **indices)


# On a CPU, SGLang would verify greedily whatever a request's temperature. A test keeps that, to see it caught.
if not os.environ.get("RIG_IGNORES_TEMPERATURE"):
    eagle_utils._verify_uses_greedy = lambda *, is_all_greedy, **_: is_all_greedy
    eagle_utils.tree_speculative_sampling_target_only = sample_chains
    eagle_utils.top_p_renorm_prob = top_p_normalize_probs_torch

_extend = Native.forward_extend


def forward_extend(self, q, k, v, layer, forward_batch, *a, **kw):
    fb = forward_batch
    if fb.forward_mode.is_target_verify() or fb.forward_mode.is_draft_extend_v2():
        fb, pos = copy.copy(fb), fb.positions.view(fb.batch_size, -1)
        fb.extend_prefix_lens, fb.seq_lens = pos[:, 0], pos[:, -1] + 1
        fb.extend_seq_lens = fb.seq_lens - fb.extend_prefix_lens
    return _extend(self, q, k, v, layer, fb, *a, **kw)


class DraftStep(Native):
    def forward_decode(self, q, k, v, layer, forward_batch, *a, **kw):
        fb = copy.copy(forward_batch)
        fb.seq_lens = fb.positions + 1
        return super().forward_decode(q, k, v, layer, fb, *a, **kw)


Native.forward_extend = forward_extend
DraftBackendFactory.create_draft_extend_backend = lambda f: Native(f.draft_model_runner)
DraftBackendFactory.create_decode_backend = lambda f: types.SimpleNamespace(
    attn_backends=[DraftStep(f.draft_model_runner) for _ in range(f.speculative_num_steps - 1)],
    init_forward_metadata=lambda fb: None,
)
