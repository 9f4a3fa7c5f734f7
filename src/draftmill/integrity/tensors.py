"""Whether stored states look like states at all."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from draftmill.integrity.arrays import as_array, in_fp32, lower_median, pieces_in_fp32, row_norms
from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Generated
from draftmill.store.codecs import STORED_DTYPE
from draftmill.store.states import SampleStates
from draftmill.target import Shape

MAX_SCALE_RATIO = 4
MIN_SAMPLES_FOR_SCALE = 5
# Neighbouring layers differ by a tenth or more, and two roundings of one layer by less than this.
SAME_LAYER_ERROR = 0.01
_COMPARED_ROWS = 32


def check_form(
    states: SampleStates | None, sample: Generated, shape: Shape, layers: Sequence[int] | None = None
) -> Iterator[Finding]:
    """Checks the tokens, shapes and types, which the other checks rely on. Without `layers`, any number will do."""
    if states is None:
        yield Finding("missing_states", "The shard holds no states for this sample.")
        return
    tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
    if states.prompt_length != len(sample.prompt_ids) or not np.array_equal(states.token_ids.numpy(), tokens):
        yield Finding("token_mismatch", "The states are of other tokens than were generated.")
    layer_count = len(layers) if layers else max(1, states.aux.shape[-1] // shape.hidden_size)
    for name, tensor, expected in (
        ("aux", states.aux, (len(tokens) - 1, layer_count * shape.hidden_size)),
        ("final", states.final, (len(sample.output_ids), shape.hidden_size)),
    ):
        if tensor.shape != expected or tensor.dtype != STORED_DTYPE:
            found = f"{tensor.dtype} {tuple(tensor.shape)}"
            yield Finding("wrong_shape", f"The {name} states are {found}, not {STORED_DTYPE} {expected}.")


def layer_names(layers: Sequence[int]) -> list[str]:
    return [*(f"layer {layer}" for layer in layers), "the final state"]


@np.errstate(all="ignore")  # The states may hold NaN or infinity.
def check_values(states: SampleStates, layers: Sequence[int]) -> tuple[list[Finding], list[float] | None]:
    """Also each layer's scale: its median row's RMS, since a first token's can be a thousand times the others'."""
    names, width = layer_names(layers), states.final.shape[1]
    aux, final = (as_array(each).reshape(len(each), -1, width) for each in (states.aux, states.final))
    # One pass over the data: a NaN or an infinity anywhere in a row shows in its norm.
    norms = [*row_norms(pieces_in_fp32(aux)).T, *row_norms(pieces_in_fp32(final)).T]
    for name, norm in zip(names, norms, strict=True):
        if not math.isfinite(norm.max()):
            return [Finding("not_finite", f"Row {np.isfinite(norm).argmin()} of {name} holds NaN or infinity.")], None

    findings, medians = [], [lower_median(norm) for norm in norms]
    # The embedding of a token that was never trained can be zero.
    for name, norm, median in list(zip(names, norms, medians, strict=True))[layers[0] == 0 :]:
        if dead := [row for row, length in enumerate(norm.tolist()) if length <= 1e-6 * median]:
            findings.append(Finding("dead_rows", f"{len(dead)} rows of {name} are zero, from row {dead[0]}."))
            break
    rows = min(_COMPARED_ROWS, len(final))  # The last rows of all parts are of the same tokens.
    last = np.concatenate([in_fp32(aux[-rows:]), in_fp32(final[-rows:])], 1)  # [rows, parts, hidden]
    products = np.vecdot(last[:, :, None], last[:, None])  # [rows, parts, parts]
    for (a, first), (b, second) in combinations(enumerate(names), 2):
        squared_distances = products[:, a, a] + products[:, b, b] - 2 * products[:, a, b]
        if lower_median(squared_distances / products[:, b, b].clip(min=1e-37)) < SAME_LAYER_ERROR**2:
            findings.append(Finding("repeated_layer", f"The states of {first} and of {second} are the same."))
            break
    return findings, [median / width**0.5 for median in medians]


@np.errstate(all="ignore")
def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """[rows, hidden] -> [rows], relative to the expected row's length."""
    ours, theirs = as_array(found), as_array(expected)
    distances = row_norms(a - b for a, b in zip(pieces_in_fp32(ours), pieces_in_fp32(theirs), strict=True))
    return torch.from_numpy(distances / row_norms(pieces_in_fp32(theirs)).clip(min=1e-20))


def check_scales(scales: Sequence[float], usual: Sequence[float], layers: Sequence[int]) -> Iterator[Finding]:
    for name, scale, median in zip(layer_names(layers), scales, usual, strict=True):
        if not median / MAX_SCALE_RATIO <= scale <= median * MAX_SCALE_RATIO:
            yield Finding("scale_outlier", f"The scale of {name} is {scale:.3g}, and the dataset's {median:.3g}.")
            return
