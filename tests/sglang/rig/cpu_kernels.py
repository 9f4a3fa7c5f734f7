"""The index kernels that every kind of speculation needs, and the way to add more."""

import sys

import sgl_kernel
import torch

sys.modules["sgl_kernel.speculative"] = sgl_kernel


def kernel(f):
    setattr(sgl_kernel, f.__name__, f)


@kernel
def assign_req_to_token_pool_cpu(reqs, table, start, end, locs, _):
    o = 0
    for r, s, e in zip(reqs.tolist(), start.tolist(), end.tolist(), strict=True):
        table[r, s:e] = locs[o : o + e - s]
        o += e - s


@kernel
def assign_extend_cache_locs_cpu(reqs, table, start, end, out, _):
    locs = torch.cat([table[r, s:e] for r, s, e in zip(reqs.tolist(), start.tolist(), end.tolist(), strict=True)])
    out[: len(locs)] = locs
