"""The plugin's writer and the worker's reader, fed the chunks that a scheduler can produce."""

import asyncio
import os
import random
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftmill.engines import ExtractionRequest
from draftmill.engines.server.spool import ByteBudget
from draftmill.engines.sglang.capture import Chunk, SpoolWriter, capture_forward, request_id
from draftmill.engines.sglang.spool import SGLangSpool
from draftmill.errors import EngineError
from draftmill.store.states.codecs import dequantized, encode

ROWS, PROMPT, HIDDEN, LAYERS = 20, 6, 4, [1, 2, 3]
TOKENS = torch.arange(100, 100 + ROWS + 4)
AUX, FINAL = torch.arange((ROWS + 4) * 12.0).view(-1, 12), -torch.arange((ROWS + 4) * 4.0).view(-1, 4)
REQUEST = ExtractionRequest("sample", TOKENS[: ROWS + 1].numpy().astype(np.int32), PROMPT)


def chunk(rid, start, end):
    return Chunk(rid, start, TOKENS[start:end], AUX[start:end], FINAL[start:end])


def captured(folder, spans, request=REQUEST):
    writer, rid = SpoolWriter(folder), request_id(PROMPT, ROWS)
    for span in spans:
        writer.put(chunk(rid, *span))
    writer.flush()
    return SGLangSpool(folder, LAYERS).take(rid, request, HIDDEN)


def assert_whole(states):
    assert torch.equal(states.aux, AUX[:ROWS])
    assert torch.equal(states.final, FINAL[PROMPT - 1 : ROWS])


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 9)), max_size=12), st.integers(0, 1))
def test_any_chunks_with_any_retractions_give_the_whole_sample(moves, overrun):
    spans, end = [], 0
    for back, length in moves:
        start = max(0, end - back) if back > 6 else end
        if start + length < ROWS:
            spans.append((start, end := start + length))
    with tempfile.TemporaryDirectory() as folder:
        assert_whole(captured(Path(folder), [*spans, (end, ROWS + overrun), (ROWS, ROWS + 1)]))
        assert list(Path(folder).iterdir()) == []


@pytest.mark.parametrize(("spans", "missing"), [([(15, 20)], "0 to 14"), ([(0, 8), (9, 20)], "8 to 8")])
def test_a_missing_row_is_an_error(tmp_path, spans, missing):
    with pytest.raises(EngineError, match=f"rows {missing} were never computed"):
        captured(tmp_path, spans)


def test_a_file_is_whole_though_each_write_takes_few_pieces_and_stops_short(tmp_path, monkeypatch):
    def short_write(descriptor, buffers):
        assert len(buffers) <= 4
        return os.write(descriptor, b"".join(buffers)[:37])

    monkeypatch.setattr("draftmill.engines.sglang.capture._MOST_BUFFERS", 4)
    monkeypatch.setattr("os.writev", short_write)
    assert_whole(captured(tmp_path, [(row, row + 1) for row in range(ROWS)]))


def test_an_idle_scheduler_is_held_up_only_while_states_are_on_their_way(tmp_path, monkeypatch):
    writer, rid, sleeps = SpoolWriter(tmp_path), request_id(PROMPT, ROWS), []
    monkeypatch.setattr("time.sleep", sleeps.append)
    for span, expected in (((0, 5), 1), ((5, ROWS), 1)):
        writer.put(chunk(rid, *span))
        writer.flush()
        writer.give_way()
        assert len(sleeps) == expected


def test_states_of_other_tokens_are_an_error(tmp_path):
    with pytest.raises(EngineError, match="other tokens"):
        captured(tmp_path, [(0, ROWS)], ExtractionRequest("sample", REQUEST.token_ids + 1, PROMPT))


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_only_marked_requests_are_written_and_a_reused_buffer_does_no_harm(tmp_path, device):
    marked = request_id(PROMPT, ROWS)
    rids = ["plain", f"../{marked}", marked, f"{marked}/../../escaped", f"{marked}\n"]
    aux, final, tokens = (torch.cat([tensor[:ROWS]] * 5).to(device) for tensor in (AUX, FINAL, TOKENS))
    batch = SimpleNamespace(rids=rids, extend_prefix_lens_cpu=[0] * 5, extend_seq_lens_cpu=[ROWS] * 5, input_ids=tokens)
    writer = SpoolWriter(tmp_path / "spool")
    capture_forward(writer, SimpleNamespace(hidden_states=aux, last_hidden_states=final), batch)
    aux.zero_()
    writer.flush()

    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [f"{marked}.safetensors"]
    assert_whole(SGLangSpool(tmp_path / "spool", LAYERS).take(marked, REQUEST, HIDDEN))


@pytest.mark.parametrize("device", DEVICES)
def test_requests_of_one_batch_get_the_codec_that_each_asks_for(tmp_path, device, monkeypatch):
    monkeypatch.setattr("draftmill.engines.sglang.capture._VALUES_AT_ONCE", 1000)
    torch.manual_seed(0)
    aux, final = (torch.randn(ROWS, width).mul(torch.rand(width) ** -2).bfloat16() for width in (192, 64))
    aux[3], aux[4, 40], aux[5, 70] = 0, torch.inf, torch.nan
    rids = [request_id(PROMPT, ROWS, in_int8=in_int8) for in_int8 in (False, True)]
    writers = [SpoolWriter(tmp_path, in_int8=in_int8) for in_int8 in (False, True)]
    for rows in (slice(0, PROMPT), *(slice(row, row + 1) for row in range(PROMPT, ROWS))):
        ids, *states = (torch.cat([tensor[rows]] * 2).to(device) for tensor in (TOKENS, aux, final))
        lengths = {"extend_prefix_lens_cpu": [0, 0], "extend_seq_lens_cpu": [PROMPT] * 2}
        batch = SimpleNamespace(rids=rids, input_ids=ids, seq_lens_cpu=torch.tensor([rows.stop] * 2), **lengths)
        output = SimpleNamespace(hidden_states=states[0], last_hidden_states=states[1])
        for writer in writers:
            capture_forward(writer, output, batch, decoding=rows.start > 0)
    for writer in writers:
        writer.flush()

    exact, rounded = (SGLangSpool(tmp_path, LAYERS).take(rid, REQUEST, 64) for rid in rids)
    for name, rows in {"aux": aux, "final": final[PROMPT - 1 :]}.items():
        torch.testing.assert_close(getattr(exact, name), rows, rtol=0, atol=0, equal_nan=True)
        found, expected = dequantized(getattr(rounded, name)), dequantized(encode(rows, "int8"))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_slow_disk_holds_the_scheduler_back_and_a_full_one_is_reported(tmp_path, monkeypatch):
    disk_answers, second_taken = threading.Event(), threading.Event()

    def full(*_):
        disk_answers.wait(60)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("draftmill.engines.sglang.capture.save_pieces", full)
    first, second = (chunk(request_id(PROMPT, ROWS), 0, ROWS) for _ in range(2))
    writer = SpoolWriter(tmp_path, max_queued_bytes=first.size)
    writer.put(first)
    threading.Thread(target=lambda: (writer.put(second), second_taken.set())).start()
    assert not second_taken.wait(0.2)
    disk_answers.set()
    assert second_taken.wait(60)
    writer.flush()
    with pytest.raises(EngineError, match="No space left"):
        SGLangSpool(tmp_path, LAYERS).take(second.request_id, REQUEST, HIDDEN)


def test_only_our_own_old_files_are_cleared(tmp_path):
    old, fresh, foreign = (tmp_path / f"{name}.safetensors" for name in (request_id(1, 2), request_id(1, 2), "model"))
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    SGLangSpool(tmp_path, LAYERS).remove_stale()
    assert set(tmp_path.iterdir()) == {fresh, foreign}


def test_a_generating_request_is_written_once_its_rows_are_announced_and_a_late_row_leaves_nothing(tmp_path):
    writer, spool, rid = SpoolWriter(tmp_path), SGLangSpool(tmp_path, LAYERS), request_id(PROMPT)
    retracted = [(0, PROMPT), *((row, row + 1) for row in range(PROMPT, 12)), (0, 13)]
    for span in [*retracted, *((row, row + 1) for row in range(13, ROWS + 1))]:
        writer.put(chunk(rid, *span))
    writer.flush()
    assert not spool.has_answer(rid)
    spool.announce_rows(rid, ROWS)
    deadline = time.monotonic() + 60
    while not spool.has_answer(rid):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_whole(spool.take(rid, REQUEST, HIDDEN))
    writer.put(chunk(rid, ROWS + 1, ROWS + 2))
    writer.flush()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_decode_steps_are_sorted_out_by_request_across_blocks_and_retractions(tmp_path, seed, device):
    draw, writer, spool = random.Random(seed), SpoolWriter(tmp_path), SGLangSpool(tmp_path, LAYERS)
    rids = [request_id(PROMPT) for _ in range(5)]
    computed = dict.fromkeys([*rids, "someone else's"], 0)
    offsets = {rid: 1000 * number for number, rid in enumerate(computed)}

    def forward(spans, *, decoding):
        aux, final = (torch.cat([t[rows] + offsets[rid] for rid, rows in spans.items()]) for t in (AUX, FINAL))
        batch = SimpleNamespace(
            rids=list(spans),
            input_ids=torch.cat([TOKENS[rows] for rows in spans.values()]).to(device),
            seq_lens_cpu=torch.tensor([rows.stop for rows in spans.values()]),
            extend_prefix_lens_cpu=[rows.start for rows in spans.values()],
            extend_seq_lens_cpu=[rows.stop - rows.start for rows in spans.values()],
        )
        output = SimpleNamespace(hidden_states=aux.to(device), last_hidden_states=final.to(device))
        capture_forward(writer, output, batch, decoding=decoding)
        output.hidden_states.zero_()
        computed.update({rid: rows.stop for rid, rows in spans.items()})

    with patch("draftmill.engines.sglang.capture.BLOCK_BYTES", draw.randint(1, 2000)):
        while running := [rid for rid, rows in computed.items() if rows <= ROWS]:
            batch = draw.sample(running, draw.randint(1, len(running)))
            if prefilled := [rid for rid in batch if not computed[rid] or draw.random() < 0.05]:
                forward({rid: slice(0, max(PROMPT, computed[rid] + 1)) for rid in prefilled}, decoding=False)
            else:
                forward({rid: slice(computed[rid], computed[rid] + 1) for rid in batch}, decoding=True)
    for rid in rids:
        spool.announce_rows(rid, ROWS)
    deadline = time.monotonic() + 60
    for rid in rids:
        while not spool.has_answer(rid):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        states = spool.take(rid, REQUEST, HIDDEN)
        assert torch.equal(states.aux, AUX[:ROWS] + offsets[rid])
        assert torch.equal(states.final, FINAL[PROMPT - 1 : ROWS] + offsets[rid])


def test_the_budget_admits_requests_in_turn_and_one_that_is_too_large_alone():
    async def admitted_after_each_release():
        budget, sizes = ByteBudget(100), {"a": 60, "b": 40, "large": 150, "c": 10}
        waits = {name: asyncio.create_task(budget.reserve(name, size)) for name, size in sizes.items()}
        for release, awaited in (("", "b"), ("a", "b"), ("b", "large"), ("large", "c")):
            budget.release(release)
            await waits[awaited]
            await asyncio.sleep(0.03)
            yield [name for name, wait in waits.items() if wait.done()]

    async def collect():
        return [len(names) async for names in admitted_after_each_release()]

    assert asyncio.run(collect()) == [2, 2, 3, 4]
