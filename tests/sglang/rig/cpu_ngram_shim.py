"""NGRAM on a CPU without sgl_kernel. Greedy only, on targets with plain attention.

SGLang's own flags, corpus and worker run. Only these index kernels and the attention over a tree are ours.
"""

import ctypes

import torch
from cpu_kernels import kernel

trees = {}


@kernel
def reconstruct_indices_from_tree_mask(mask, lens, positions, index, nxt, sibling, batch, n):
    trees["lineage"] = mask.view(batch, n, n).clone()
    positions[:] = (lens[:, None] + trees["lineage"].sum(-1) - 1).flatten()
    index[:] = torch.arange(batch * n).view_as(index)


@kernel
def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    for b, (tokens, wanted) in enumerate(zip(candidates, target_predict, strict=True)):
        path = [0]
        for node, lineage in enumerate(trees["lineage"][b]):
            if lineage.nonzero().flatten().tolist() == [*path, node] and tokens[node] == wanted[path[-1]]:
                path.append(node)
        predicts[retrive_index[b, path]] = wanted[path].to(predicts.dtype)
        accept_index[b, : len(path)] = retrive_index[b, path]
        accept_token_num[b] = len(path) - 1


@kernel
def fill_accept_out_cache_loc_cpu(accept_index, locs, out):
    accepted = accept_index[accept_index >= 0]
    out[: len(accepted)] = locs[accepted]


@kernel
def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    for pointer, stride in zip(pointers.tolist(), strides.tolist(), strict=True):
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            ctypes.memmove(pointer + target * stride, pointer + source * stride, stride)


def patch_attention():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Native

    extend, attend = Native.forward_extend, Native._run_sdpa_forward_extend

    def forward_extend(self, q, k, v, layer, forward_batch, *a, **kw):
        trees["batch"] = forward_batch if forward_batch.forward_mode.is_target_verify() else None
        return extend(self, q, k, v, layer, forward_batch, *a, **kw)

    def attend_over_trees(self, q, out, keys, values, table, requests, *a, **kw):
        if not (batch := trees["batch"]):
            return attend(self, q, out, keys, values, table, requests, *a, **kw)
        n = trees["lineage"].shape[1]
        for b, lineage in enumerate(trees["lineage"]):
            rows, cached = slice(b * n, b * n + n), int(batch.positions[b * n])
            slots = torch.cat([table[requests[b], :cached], batch.out_cache_loc[rows]])
            heads_first = (tensor.transpose(0, 1) for tensor in (q[rows], keys[slots], values[slots]))
            mask = torch.cat([lineage.new_ones(n, cached), lineage], dim=1)
            attended = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, mask, scale=kw["scaling"], enable_gqa=True
            )
            out[rows] = attended.transpose(0, 1)
        return out

    Native.forward_extend, Native._run_sdpa_forward_extend = forward_extend, attend_over_trees


patch_attention()
