"""Whether stored states look like states at all."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Generated
from draftmill.store.codecs import STORED_DTYPE
from draftmill.store.states import SampleStates
from draftmill.target import Shape

MAX_SCALE_RATIO = 4
MIN_SAMPLES_FOR_SCALE = 5
# Neighbouring layers differ by a tenth or more, and two roundings of one layer by less than this.
SAME_LAYER_ERROR = 0.01
_COMPARED_ROWS, _VALUES_IN_CACHE = 32, 1 << 19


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


def check_values(states: SampleStates, layers: Sequence[int]) -> tuple[list[Finding], list[float] | None]:
    """Also each layer's scale: its median row's RMS, since a first token's can be a thousand times the others'."""
    parts, names = [*states.aux.chunk(len(layers), -1), states.final], layer_names(layers)
    # One pass over the data: a NaN or an infinity anywhere in a row shows in its norm.
    norms = [_row_norms(part) for part in parts]
    for name, norm in zip(names, norms, strict=True):
        if bad := (~norm.isfinite()).nonzero().flatten().tolist():
            return [Finding("not_finite", f"Row {bad[0]} of {name} holds NaN or infinity.")], None

    findings = []
    # The embedding of a token that was never trained can be zero.
    for name, norm in list(zip(names, norms, strict=True))[layers[0] == 0 :]:
        if dead := (norm <= 1e-6 * norm.median()).nonzero().flatten().tolist():
            findings.append(Finding("dead_rows", f"{len(dead)} rows of {name} are zero, from row {dead[0]}."))
            break
    rows = min(_COMPARED_ROWS, len(states.final))  # The last rows of all parts are of the same tokens.
    for (first, a), (second, b) in combinations(zip(names, (part[-rows:] for part in parts), strict=True), 2):
        if row_errors(a, b).median() < SAME_LAYER_ERROR:
            findings.append(Finding("repeated_layer", f"The states of {first} and of {second} are the same."))
            break
    return findings, [norm.median().item() / states.final.shape[1] ** 0.5 for norm in norms]


def _in_cache_pieces(part: Tensor) -> Iterator[np.ndarray]:
    """Yields a few rows at a time in fp32, for NumPy, which works on the caller's thread alone.

    torch would share each piece among all cores and wait for the last, which takes milliseconds beside a busy server.
    """
    for rows in torch.split(part, max(1, _VALUES_IN_CACHE // part.shape[-1])):
        if rows.dtype == torch.bfloat16:  # NumPy lacks this type, whose bits are the upper half of fp32's.
            yield np.left_shift(rows.view(torch.uint16).numpy(), 16, dtype=np.uint32).view(np.float32)
        else:
            yield rows.float().numpy()


@np.errstate(all="ignore")  # The states may hold NaN or infinity.
def _norms(pieces: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.sqrt(np.concatenate([np.vecdot(rows, rows) for rows in pieces])))


def _row_norms(part: Tensor) -> Tensor:
    return _norms(_in_cache_pieces(part))


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """[rows, hidden] -> [rows], relative to the expected row's length."""
    pieces = zip(_in_cache_pieces(found), _in_cache_pieces(expected), strict=True)
    return _norms(ours - theirs for ours, theirs in pieces) / _row_norms(expected).clamp(min=1e-20)


def check_scales(scales: Sequence[float], usual: Sequence[float], layers: Sequence[int]) -> Iterator[Finding]:
    for name, scale, median in zip(layer_names(layers), scales, usual, strict=True):
        if not median / MAX_SCALE_RATIO <= scale <= median * MAX_SCALE_RATIO:
            yield Finding("scale_outlier", f"The scale of {name} is {scale:.3g}, and the dataset's {median:.3g}.")
            return
