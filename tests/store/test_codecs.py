import io
from unittest.mock import patch

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.eagle3.batch import pack
from draftmill.runtime.hashing import checksum
from draftmill.runtime.pieces import Pieces
from draftmill.store.states import (
    SampleStates,
    StatesHeader,
    StatesLayout,
    decode_states,
    encode_states,
    lay_out_states,
)
from draftmill.store.states.codecs import dequantized, encode, part_norms, part_products, select_parts, unzipped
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


@given(**SHAPES, parts=st.integers(1, 3), codecs=st.tuples(*[st.sampled_from(["bf16", "int8"])] * 2))
def test_norms_and_products_of_stored_rows_are_those_of_the_decoded_ones(rows, blocks, seed, parts, codecs):
    aux = encode(wide_ranging(rows + 3, parts * blocks, seed), codecs[0])
    final = encode(wide_ranging(rows, blocks, seed + 1), codecs[1])
    exact = torch.cat([dequantized(aux)[3:], dequantized(final)], 1).double().view(rows, parts + 1, -1)
    norms = exact.norm(dim=-1)
    # `dequantized` rounds to bf16, and the kernels don't.
    np.testing.assert_allclose(part_norms(aux, parts)[3:], norms[:, :-1], rtol=0.01)
    errors = torch.from_numpy(part_products([aux, final], rows, 32 * blocks)) - exact @ exact.mT
    assert (errors.abs() <= 0.01 * norms[:, None] * norms[:, :, None]).all()


@given(**SHAPES)
def test_int8_errs_by_a_small_share_of_each_blocks_own_largest_value(rows, blocks, seed):
    states = wide_ranging(rows, blocks, seed)
    stored = encode(states, "int8")
    errors = (dequantized(stored).float() - states.float()).view(rows, blocks, 32).abs().amax(-1)
    assert (errors <= 0.008 * states.float().view(rows, blocks, 32).abs().amax(-1)).all()
    assert stored.nbytes == rows * blocks * 34


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_no_codec_hides_a_dead_row_or_a_value_that_is_not_finite(codec, bad):
    states = wide_ranging(3, 8, 0)
    states[0], states[1, 40] = 0, bad
    decoded = dequantized(encode(states, codec))
    assert not decoded[0].any()
    assert decoded.isfinite().all(-1).tolist() == [True, False, True]


def with_outliers(rows, width, seed):
    """Gives states like a real model's, in which a few channels are hundreds of times larger, and those channels."""
    generator = torch.Generator().manual_seed(seed)
    states, large = torch.randn(rows, width, generator=generator) + 0.5, torch.randperm(width, generator=generator)[:3]
    states[:, large] *= 300
    return (states * 10 ** (8 * torch.rand(rows, 1, generator=generator) - 4)).bfloat16(), large


@given(st.integers(1, 20), st.sampled_from([576, 960, 7168]), st.integers(0, 1000))
def test_int4s_error_is_that_of_four_bits_whatever_the_outliers(rows, width, seed):
    states, large = with_outliers(rows, width, seed)
    errors = dequantized(encode(states, "int4")).float() - states.float()
    assert (errors.norm(dim=-1) < 0.17 * states.float().index_fill(1, large, 0).norm(dim=-1)).all()


def test_int4_takes_under_a_third_of_four_bf16_states_and_keeps_the_final_one_in_int8():
    aux, final = with_outliers(3 * 199, 7168, 0)[0].view(199, -1), with_outliers(199, 7168, 1)[0]
    data = encode_states(StatesHeader("", [1, 2, 3], "int4"), [SampleStates("s", 1, torch.arange(200), aux, final)])
    assert len(data) <= 200 * 4 * 7168 * 2 / 3
    (decoded,) = decode_states(data)[1]
    assert torch.equal(decoded.final, dequantized(encode(final, "int8")))
    stored = decode_states(data, quantized=True)[1][0].aux
    assert torch.equal(dequantized(select_parts(stored, 3, [2])), decoded.aux[:, 2 * 7168 :])


def test_int4_reads_stored_bytes_as_it_always_did():
    """The signs and the transform are part of the format, and a round trip would not notice a change in them."""
    stored = torch.cat([torch.arange(32) * 7, torch.tensor([128, 63])]).to(torch.uint8).view(1, 1, 34)
    assert dequantized(stored)[0, :4].tolist() == pytest.approx([-4.75, -9.75, 7.531, -3.766], rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("codec", ["bf16", "zstd", "int8", "int4"])
def test_a_batch_decoded_on_its_device_holds_what_validation_read(codec, device):
    samples = [
        SampleStates(str(n), 3, torch.arange(n), wide_ranging(n - 1, 6, n), wide_ranging(n - 3, 2, n)) for n in (5, 30)
    ]
    data = encode_states(StatesHeader("", [1, 2, 3], codec), samples)
    assert len(data) <= sum(StatesLayout(64, 3, codec).max_bytes(3, n - 3) for n in (5, 30))
    header, raw = decode_states(data, quantized=True)
    ours, checked = (pack(each, torch.ones(30, 64), torch.device(device)) for each in (raw, decode_states(data)[1]))
    rounds_otherwise = codec == "int4" and device == "cuda"
    torch.testing.assert_close(ours.aux, checked.aux, rtol=0, atol=2**-7 * checked.aux.abs().max() * rounds_otherwise)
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


@given(st.lists(st.binary(max_size=9), max_size=8), st.integers(0, 80), st.integers(0, 80))
def test_pieces_read_hash_and_write_as_their_joined_bytes(parts, start, length):
    whole, pieces = b"".join(parts), Pieces(parts)
    assert (len(pieces), pieces[start : start + length]) == (len(whole), whole[start : start + length])
    assert checksum(pieces) == xxhash.xxh3_128_hexdigest(whole)
    written = bytearray()

    def short_write(_, buffers):
        written.extend(taken := b"".join(buffers)[:5])
        return len(taken)

    with patch("os.writev", short_write):
        pieces.write_to(0)
    assert written == whole


@pytest.mark.parametrize("codec", ["bf16", "zstd", "int8", "int4"])
def test_torch_alone_loads_a_shard_of_many_samples_of_one_length(codec):
    torch.manual_seed(0)
    samples = [SampleStates(str(n), 2, torch.arange(5) + n, torch.randn(4, 128), torch.randn(3, 64)) for n in range(12)]
    samples[3] = SampleStates("no output", 5, torch.arange(5), torch.randn(4, 128), torch.empty(0, 64))
    shard = lay_out_states(StatesHeader("", [1, 2], codec), samples)
    loaded = torch.load(io.BytesIO(bytes(shard.data)), weights_only=True)["samples"]
    for found, record in zip(loaded, shard.records, strict=True):
        assert all(torch.equal(found[name], record[name]) for name in ("token_ids", "aux", "final"))
