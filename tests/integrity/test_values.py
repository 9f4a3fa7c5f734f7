"""The checks of values at Kimi-K2.5's width, against the same arithmetic in fp64."""

from dataclasses import replace

import pytest
import torch

from draftmill.integrity.tensors import check_values, row_errors
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized, encode

LAYERS, WIDTH, PROMPT, ROWS = [2, 30, 58], 7168, 20, 330


@pytest.fixture
def states():
    """They take several pieces, the last a short one, and have a few huge channels as real ones do."""
    torch.manual_seed(0)
    aux = torch.randn(ROWS, len(LAYERS) * WIDTH) * torch.rand(ROWS, 1).add(0.5)
    aux[:, ::509] *= 300
    final = torch.randn(ROWS - PROMPT + 1, WIDTH)
    return SampleStates("", PROMPT, torch.zeros(ROWS + 1), aux.bfloat16(), final.bfloat16())


def test_scales_are_each_layers_median_rms(states):
    parts = *states.aux.chunk(len(LAYERS), -1), states.final
    expected = [part.double().square().mean(-1).sqrt().median().item() for part in parts]
    assert check_values(states, LAYERS) == ([], pytest.approx(expected, rel=1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_row_errors_take_any_float_type_and_a_slice_of_columns(states, dtype):
    found, expected = states.aux[:, :WIDTH], (1.1 * states.aux[:, :WIDTH].float() + 1).to(dtype)
    exact = (found.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    torch.testing.assert_close(row_errors(found, expected), exact.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("factor", "codes"), [(1, ["repeated_layer"]), (1.008, ["repeated_layer"]), (1.012, [])])
def test_layers_are_the_same_if_within_a_hundredth(states, factor, codes):
    states.aux[:, -WIDTH:] = factor * states.aux[:, :WIDTH].float()
    assert [finding.code for finding in check_values(states, LAYERS)[0]] == codes


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found_in_the_last_piece(states, value):
    states.aux[ROWS - 1, WIDTH + 7] = value
    (finding,), scales = check_values(states, LAYERS)
    assert (finding.message, scales) == (f"Row {ROWS - 1} of layer 30 holds NaN or infinity.", None)


@pytest.mark.parametrize(
    ("place", "value", "codes"),
    [
        ((0, 0), 1, []),
        ((ROWS - 1, 2 * WIDTH + 7), torch.nan, ["not_finite"]),
        ((0, 3), -torch.inf, ["not_finite"]),
        ((40, slice(WIDTH, 2 * WIDTH)), 0, ["dead_rows"]),
        ((slice(None), slice(2 * WIDTH)), 0.5, ["repeated_layer"]),
    ],
)
def test_int8_rows_get_the_verdict_that_they_would_once_decoded(states, place, value, codes):
    states.aux[place] = value
    stored = replace(states, aux=encode(states.aux, "int8"), final=encode(states.final, "int8"))
    findings, scales = check_values(
        replace(stored, aux=dequantized(stored.aux), final=dequantized(stored.final)), LAYERS
    )
    assert [finding.code for finding in findings] == codes
    assert check_values(stored, LAYERS) == (findings, scales and pytest.approx(scales, rel=2e-3))
