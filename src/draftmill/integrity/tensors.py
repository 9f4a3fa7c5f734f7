"""Whether stored states look like states at all, and whether they equal the same sample's, extracted again.

Eight threads run those checks at once. Each torch call, however small, hands the GIL to another of them, and hundreds
of those for each sample would set the pace. A larger call also waits for all cores, some of which a server is using.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.integrity.samples import Finding, Generated
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import STORED_DTYPE, decoded_form, in_fp32, part_norms, part_products
from draftmill.target import Shape

_VALUES_AT_ONCE = 1 << 21

MAX_SCALE_RATIO = 4
MIN_SAMPLES_FOR_SCALE = 5
# Neighbouring layers differ by a tenth or more, and two roundings of one layer by less than this.
SAME_LAYER_ERROR = 0.01
_COMPARED_ROWS = 32

# A token that is routed to other experts differs by much, so a few rows may.
MAX_DIFFERING_ROWS = 0.3
# Layers of one sample move together from token to token, and other samples' don't.
SAME_SAMPLE_CORRELATION = 0.5
REPEAT_ERROR_MARGIN = 2
MAX_MEASURED_TOLERANCE = 0.5
"""With a wider tolerance, distant layers would pass for each other."""


def as_array(tensor: Tensor) -> np.ndarray:
    """NumPy lacks bf16, so that is given as a view of its bits, which `in_fp32` reads."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.float()).numpy()


def pieces_in_fp32(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields some rows at a time. Each piece overwrites the last, since fresh memory would take twice as long."""
    rows = max(1, _VALUES_AT_ONCE // math.prod(values.shape[1:]))
    buffer = np.empty(values[:rows].shape, np.uint32)
    for start in range(0, max(1, len(values)), rows):
        piece = values[start : start + rows]
        yield in_fp32(piece, buffer[: len(piece)])


def row_norms(pieces: Iterable[np.ndarray]) -> np.ndarray:
    norms: np.ndarray = np.sqrt(np.concatenate([np.vecdot(rows, rows) for rows in pieces]))
    return norms


def lower_median(values: np.ndarray) -> float:
    return float(statistics.median_low(values.tolist()))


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
    layer_count = len(layers) if layers else max(1, decoded_form(states.aux)[1][-1] // shape.hidden_size)
    for name, tensor, expected in (
        ("aux", states.aux, (len(tokens) - 1, layer_count * shape.hidden_size)),
        ("final", states.final, (len(sample.output_ids), shape.hidden_size)),
    ):
        dtype, found = decoded_form(tensor)
        if (dtype, found) != (STORED_DTYPE, expected):
            yield Finding("wrong_shape", f"The {name} states are {dtype} {found}, not {STORED_DTYPE} {expected}.")


def layer_names(layers: Sequence[int]) -> list[str]:
    return [*(f"layer {layer}" for layer in layers), "the final state"]


@np.errstate(all="ignore")  # The states may hold NaN or infinity.
def check_values(states: SampleStates, layers: Sequence[int]) -> tuple[list[Finding], list[float] | None]:
    """Also gives each layer's scale, as its median row's RMS: a first token's can be a thousand times the others'."""
    names = layer_names(layers)
    width = decoded_form(states.final)[1][1]
    # One pass over the data: a NaN or an infinity anywhere in a row shows in its norm.
    norms = [*part_norms(states.aux, len(layers)).T, *part_norms(states.final, 1).T]
    for name, norm in zip(names, norms, strict=True):
        if not math.isfinite(norm.max()):
            return [Finding("not_finite", f"Row {np.isfinite(norm).argmin()} of {name} holds NaN or infinity.")], None

    findings = []
    medians = [lower_median(norm) for norm in norms]
    # The embedding of a token that was never trained can be zero.
    for name, norm, median in list(zip(names, norms, medians, strict=True))[layers[0] == 0 :]:
        dead = np.flatnonzero(norm <= 1e-6 * median)
        if len(dead):
            findings.append(Finding("dead_rows", f"{len(dead)} rows of {name} are zero, from row {dead[0]}."))
            break
    distances = _distances_between_parts(states, width).tolist()
    for (a, first), (b, second) in combinations(enumerate(names), 2):
        if distances[a][b] < SAME_LAYER_ERROR**2:
            findings.append(Finding("repeated_layer", f"The states of {first} and of {second} are the same."))
            break
    return findings, [median / width**0.5 for median in medians]


def _distances_between_parts(states: SampleStates, width: int) -> np.ndarray:
    """Gives [parts, parts]: the median row's squared distance from one part to another, relative to the second."""
    rows = min(_COMPARED_ROWS, len(states.final))  # The last rows of all parts are of the same tokens.
    products = part_products([states.aux, states.final], rows, width)
    squares = products.diagonal(0, 1, 2)
    distances = (squares[:, :, None] + squares[:, None] - 2 * products) / squares[:, None].clip(min=1e-37)
    distances.sort(0)
    median: np.ndarray = distances[(rows - 1) // 2]
    return median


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


@dataclass(frozen=True)
class Comparison:
    """All that the verdict needs of two extractions, whatever the tolerance."""

    errors: list[float]
    """This has each layer's relative error, which all but `MAX_DIFFERING_ROWS` of its rows stay within."""
    is_related: bool

    def judge(self, layers: Sequence[int], max_error: float) -> Finding | None:
        differing = [layer for layer, error in zip(layers, self.errors, strict=True) if error > max_error]
        if not differing:
            return None
        if len(differing) < len(layers) or self.is_related:
            listed = " and ".join(map(str, differing))
            message = f"What is stored as layer {listed} is not what a second extraction gives there."
            return Finding("wrong_layers", message)
        return Finding(
            "foreign_states", "The aux states are unrelated to a second extraction's, as if of other tokens."
        )


def compare(stored: SampleStates, fresh: SampleStates, layer_count: int, rounded: Tensor | None = None) -> Comparison:
    """`rounded` is the fresh aux states through a lossy codec, whose own error does not count."""
    outputs = len(stored.final)
    pairs = zip(stored.aux[-outputs:].chunk(layer_count, -1), fresh.aux[-outputs:].chunk(layer_count, -1), strict=True)
    is_same_sample = any(_correlation(*pair) > SAME_SAMPLE_CORRELATION for pair in pairs)
    return Comparison(errors_by_layer(stored, fresh, layer_count, rounded), is_same_sample)


def errors_by_layer(
    stored: SampleStates, fresh: SampleStates, layer_count: int, rounded: Tensor | None = None
) -> list[float]:
    pairs = list(zip(stored.aux.chunk(layer_count, -1), fresh.aux.chunk(layer_count, -1), strict=True))
    errors = [row_errors(*pair) for pair in pairs]
    if rounded is not None:  # Independent errors add as squares.
        own = (row_errors(a, b) for a, (_, b) in zip(rounded.chunk(layer_count, -1), pairs, strict=True))
        errors = [(total**2 - codec**2).clamp(min=0).sqrt() for total, codec in zip(errors, own, strict=True)]
    # The output's rows also count alone: a long system text is the same in every sample.
    return [max(_bound_of_most(rows), _bound_of_most(rows[-len(stored.final) :])) for rows in errors]


def tolerance_for(least: float, repeat_error: float) -> float:
    """Widens the recipe's tolerance for an engine whose own extractions of one sample differ by `repeat_error`."""
    return max(least, min(REPEAT_ERROR_MARGIN * repeat_error, MAX_MEASURED_TOLERANCE))


def _bound_of_most(errors: Tensor) -> float:
    return errors.nan_to_num(1e9, 1e9).sort(descending=True).values[int(MAX_DIFFERING_ROWS * len(errors))].item()


def _correlation(a: Tensor, b: Tensor) -> float:
    a = a.float()
    b = b.float()
    return F.cosine_similarity(a - a.mean(0), b - b.mean(0)).median().item()
