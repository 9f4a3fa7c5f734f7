import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.eagle3.batch import pack
from draftmill.store.codecs import dequantized, encode, unzipped
from draftmill.store.states import SampleStates, StatesHeader, StatesLayout, decode_states, encode_states
from draftmill.store.tensors import decode_tensors, encode_tensors
from tests.engines.test_sglang_spool import DEVICES

SHAPES = {"rows": st.integers(1, 40), "blocks": st.integers(1, 5), "seed": st.integers(0, 1000)}


def wide_ranging(rows, blocks, seed):
    generator = torch.Generator().manual_seed(seed)
    scales = 10 ** (12 * torch.rand(rows, blocks, 1, generator=generator) - 6)
    return (torch.randn(rows, blocks, 32, generator=generator) * scales).flatten(1).bfloat16()


@given(**SHAPES)
def test_zstd_gives_back_every_bit_of_any_value(rows, blocks, seed):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**15), 2**15, (rows, 2 * blocks), dtype=torch.int16, generator=generator)[:, ::2]
    assert torch.equal(unzipped(encode(bits.view(torch.bfloat16), "zstd")).view(torch.int16), bits)


@given(**SHAPES)
def test_int8_errs_by_a_small_share_of_each_blocks_own_largest_value(rows, blocks, seed):
    states = wide_ranging(rows, blocks, seed)
    stored = encode(states, "int8")
    errors = (dequantized(stored).float() - states.float()).view(rows, blocks, 32).abs().amax(-1)
    assert (errors <= 0.008 * states.float().view(rows, blocks, 32).abs().amax(-1)).all()
    assert stored.nbytes == rows * blocks * 34


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_int8_hides_neither_a_dead_row_nor_a_value_that_is_not_finite(bad):
    states = wide_ranging(3, 2, 0)
    states[0], states[1, 40] = 0, bad
    decoded = dequantized(encode(states, "int8"))
    assert not decoded[0].any()
    assert decoded.isfinite().all(-1).tolist() == [True, False, True]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("codec", ["bf16", "zstd", "int8"])
def test_a_batch_decoded_on_its_device_holds_what_validation_read(codec, device):
    samples = [
        SampleStates(str(n), 3, torch.arange(n), wide_ranging(n - 1, 3, n), wide_ranging(n - 3, 1, n)) for n in (5, 30)
    ]
    data = encode_states(StatesHeader("", [1, 2, 3], codec), samples)
    assert len(data) <= sum(StatesLayout(32, 3, codec).max_bytes(3, n - 3) for n in (5, 30))
    header, raw = decode_states(data, quantized=True)
    ours, checked = (pack(each, torch.ones(30, 32), torch.device(device)) for each in (raw, decode_states(data)[1]))
    assert torch.equal(ours.aux, checked.aux)
    assert torch.equal(ours.teacher_states, checked.teacher_states)
    assert torch.equal(decode_states(encode_states(header, raw))[1][1].aux, decode_states(data)[1][1].aux)


def test_a_file_that_was_read_into_an_array_is_decoded_without_a_copy():
    matrix = wide_ranging(6, 2, 0)
    values = {
        "plain": [1, "a"],
        "view": matrix[2:, ::2].T,
        "whole": matrix,
        "empty": torch.ones(0, 3),
        "one": torch.tensor(7),
    }
    array = np.frombuffer(encode_tensors(values), np.uint8).copy()
    decoded = decode_tensors(array.data)
    assert decoded.pop("plain") == values.pop("plain")
    torch.testing.assert_close(decoded, values, atol=0, rtol=0)
    assert 0 < decoded["whole"].data_ptr() - array.ctypes.data < len(array)
