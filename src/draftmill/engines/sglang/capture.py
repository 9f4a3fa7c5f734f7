"""The SGLang plugin that writes hidden states to a spool folder. It runs inside SGLang's scheduler process.

It imports nothing of draftmill, because the launcher hands SGLang a copy of this one file.

A request is marked by its id, which says how many rows it has. It gets `<id>.safetensors` when all have been seen, or
`<id>.error` if one can't be. Either appears whole. A request that generates has 0 rows in its id, as nobody knows them
yet. Once it has its answer, the client writes their number to `<id>.rows`.

An id whose UUID has version 8 asks for the store's `int8` codec. The GPU encodes that in no time, and every later step
then moves half the bytes.
"""

import importlib
import json
import logging
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

logger = logging.getLogger(__name__)

SPOOL_VARIABLE = "DRAFTMILL_SPOOL"
STATES_SUFFIX = ".safetensors"
ERROR_SUFFIX = ".error"
ROWS_SUFFIX = ".rows"
# The 1 is the version of the spool's format. No id that matches can name a path outside the spool.
REQUEST_ID = re.compile(r"draftmill1-[0-9a-f]{32}-(?P<prompt>[1-9][0-9]{0,8})-(?P<rows>0|[1-9][0-9]{0,8})")

_UUID_VERSION = len("draftmill1-") + 12
_INT8_VERSION = "8"
_INT8_BLOCK = 32
_INT8_LARGEST = 127
_VALUES_AT_ONCE = 1 << 24
"""Encoding so many takes 150 MB of the GPU. A server leaves little memory free, and a whole prefill would take 1 GB."""

MAX_QUEUED_BYTES = 4 << 30
ABANDONED_SECONDS = 1800
BLOCK_BYTES = 256 << 20
"""Decode steps are sorted out by request once this much has come, so that no step costs a tensor for each request."""
WRITERS = 6
_LOOK_SECONDS = 0.02
_IDLE_SECONDS = 0.005
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")
_DTYPES = {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int8: "I8",
}


def request_id(prompt_length: int, rows: int = 0, *, in_int8: bool = False) -> str:
    rid = f"draftmill1-{uuid.uuid4().hex}-{prompt_length}-{rows}"
    return rid[:_UUID_VERSION] + _INT8_VERSION + rid[_UUID_VERSION + 1 :] if in_int8 else rid


def asks_for_int8(request_id: str) -> bool:
    return request_id[_UUID_VERSION] == _INT8_VERSION


def quantized(states: torch.Tensor) -> torch.Tensor:
    """[rows, blocks * 32] -> [rows, blocks * 34]: a row's values, then the bytes of its scales."""
    blocks = states.bfloat16().float().unflatten(1, (-1, _INT8_BLOCK))
    # A NaN or an infinity carries over into the scale, so validation still finds it.
    scales = (blocks.abs().amax(-1) / _INT8_LARGEST).bfloat16()
    values = blocks.div_(scales[..., None]).nan_to_num_(0).round_().clamp_(-_INT8_LARGEST, _INT8_LARGEST)
    return torch.cat([values.to(torch.int8).flatten(1), scales.view(torch.int8)], dim=1)


@dataclass
class Chunk:
    """The rows of one request in one forward pass."""

    request_id: str
    start: int
    token_ids: torch.Tensor  # [rows]
    aux: torch.Tensor  # [rows, layers * hidden]
    final: torch.Tensor  # [rows, hidden]
    copied: torch.cuda.Event | None = None

    @property
    def size(self) -> int:
        return self.aux.nbytes + self.final.nbytes


@dataclass
class _Part:
    """Some of a request's rows: its token ids, aux and final states, each as [rows, bytes]."""

    start: int
    arrays: list[np.ndarray]


class _Block:
    """Host memory into which decode steps are copied, one after another."""

    def __init__(self, tensors: tuple[torch.Tensor, ...]) -> None:
        self.row_bytes = sum(tensor[0].nbytes for tensor in tensors)
        self.capacity = max(len(tensors[0]), BLOCK_BYTES // self.row_bytes)
        self.used = 0
        self.tensors = [
            torch.empty(self.capacity, *tensor.shape[1:], dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            for tensor in tensors
        ]
        self.arrays = list(map(_as_bytes, self.tensors))


@dataclass
class _Step:
    """A decode step has a row for each request, from `first_row` of the block on."""

    block: _Block
    first_row: int
    request_ids: list[str]
    lengths: list[int]
    copied: torch.cuda.Event | None

    @property
    def size(self) -> int:
        return len(self.lengths) * self.block.row_bytes


@dataclass
class _Unfinished:
    prompt_length: int
    rows: int
    layouts: list[tuple[torch.dtype, torch.Size]]
    """The type and the shape of a row of each tensor."""
    parts: list[_Part] = field(default_factory=list)
    in_block: list[int] = field(default_factory=list)
    """The block's rows that follow the parts."""
    seen: int = 0
    touched: float = 0.0


def share_with_folder(file: Path) -> None:
    """Opens a file of the spool to the folder's owner and group, and to nobody else.

    The server and the worker are often two users, as when one is root in a container.
    """
    folder = file.parent.stat()
    with suppress(PermissionError):
        os.chown(file, folder.st_uid if os.geteuid() == 0 else -1, folder.st_gid)
    file.chmod(0o660)


class SpoolWriter:
    """Sorts rows by request on a thread of its own, and writes files on others.

    `put` blocks while they are too far behind. They share the GIL with a scheduler that is slow to hand it back, so
    they must seldom give it up. Every torch call does, even for a slice. So they work on NumPy arrays, and release it
    only for large copies.

    A writer serves either the requests that ask for `int8`, or the others.
    """

    def __init__(self, folder: Path, max_queued_bytes: int = MAX_QUEUED_BYTES, *, in_int8: bool = False) -> None:
        self.in_int8 = in_int8
        self._folder = folder
        self._max_queued_bytes = max_queued_bytes
        self._queue: deque[Chunk | _Step] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._unfinished: dict[str, _Unfinished] = {}
        self._answered: dict[str, float] = {}  # Overlap scheduling can bring one more row, and a failed request many.
        self._filling: _Block | None = None  # The scheduler's.
        self._last_step: _Step | None = None
        self._writers = ThreadPoolExecutor(WRITERS, thread_name_prefix="draftmill-writer")
        threading.Thread(target=self._sort_forever, name="draftmill-spool", daemon=True).start()

    def serves(self, request_id: str) -> bool:
        return bool(REQUEST_ID.fullmatch(request_id)) and asks_for_int8(request_id) == self.in_int8

    def put(self, chunk: Chunk | _Step) -> None:
        size = chunk.size
        with self._changed:
            self._changed.wait_for(
                lambda: not self._queued_bytes or self._queued_bytes + size <= self._max_queued_bytes
            )
            self._queue.append(chunk)
            self._queued_bytes += size
            self._changed.notify_all()

    def put_step(self, request_ids: list[str], lengths: list[int], tensors: tuple[torch.Tensor, ...]) -> None:
        """Queues a decode step: its token ids, aux and final states, and each request's length with this token."""
        if self._filling is None or self._filling.used + len(lengths) > self._filling.capacity:
            self._filling = _Block(tensors)
        block = self._filling
        first = self._filling.used
        block.used += len(lengths)
        for host, tensor in zip(block.tensors, tensors, strict=True):
            host[first : block.used].copy_(tensor, non_blocking=True)
        self.put(_Step(block, first, request_ids, lengths, _record_event(tensors[0])))

    def give_way(self) -> None:
        """Called by an idle scheduler. It spins, and lets go of the GIL too briefly for another thread to get it."""
        if self._queued_bytes or self._unfinished:
            time.sleep(_IDLE_SECONDS)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue and not self._queued_bytes)

    def report(self, request_id: str, reason: str) -> None:
        if request_id in self._answered:
            return
        self._answered[request_id] = time.monotonic()
        self._write_error(request_id, reason)

    def _write_error(self, request_id: str, reason: str) -> None:
        logger.error("draftmill could not capture %s: %s", request_id, reason)
        try:
            self._publish(request_id + ERROR_SUFFIX, lambda path: path.write_text(reason))
        except OSError:
            logger.exception("draftmill can't write to its spool")

    def _sort_forever(self) -> None:
        looked = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue, _LOOK_SECONDS if self._unfinished else None)
                item = self._queue[0] if self._queue else None
            if isinstance(item, _Step):
                self._add_step(item)
            elif item:
                with self._reporting(item.request_id):
                    self._add(item)
            if item:
                self._queue.popleft()
                self._count(-item.size)
            if time.monotonic() - looked > _LOOK_SECONDS:
                self._look_for_ends()
                looked = time.monotonic()

    def _count(self, queued_bytes: int) -> None:
        with self._changed:
            self._queued_bytes += queued_bytes
            self._changed.notify_all()

    @contextmanager
    def _reporting(self, request_id: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # If this thread died, the scheduler would block on it for good.
            self._unfinished.pop(request_id, None)
            self.report(request_id, str(error))

    def _look_for_ends(self) -> None:
        # Nothing tells us of a request that was aborted.
        oldest = time.monotonic() - ABANDONED_SECONDS
        self._unfinished = {rid: request for rid, request in self._unfinished.items() if request.touched > oldest}
        for rid in list(takewhile(lambda rid: self._answered[rid] < oldest, list(self._answered))):
            del self._answered[rid]
        with suppress(OSError):
            for name in os.listdir(self._folder):  # noqa: PTH208, since paths would take ten times as long.
                rid = name.removesuffix(ROWS_SUFFIX)
                request = self._unfinished.get(rid)
                if request and not request.rows:
                    with self._reporting(rid):
                        request.rows = int((self._folder / name).read_text())
                        self._publish_if_whole(rid)

    def _add_step(self, step: _Step) -> None:
        if self._last_step and self._last_step.block is not step.block:
            for rid in list(self._unfinished):
                with self._reporting(rid):
                    self._gather(rid)
        self._last_step = step
        now = time.monotonic()
        for row, (rid, length) in enumerate(zip(step.request_ids, step.lengths, strict=False), start=step.first_row):
            request = self._unfinished.get(rid)
            if request and request.seen == length - 1:
                request.in_block.append(row)
                request.seen = length
                request.touched = now
                if request.rows:
                    with self._reporting(rid):
                        self._publish_if_whole(rid)
            elif rid not in self._answered and self.serves(rid):  # The row is out of order.
                with self._reporting(rid):
                    ids, aux, final = (tensor[row : row + 1] for tensor in step.block.tensors)
                    self._add(Chunk(rid, length - 1, ids, aux, final, step.copied))

    def _gather(self, request_id: str) -> None:
        """Copies a request's rows out of the block, or one long request would keep every block that it was in."""
        request = self._unfinished[request_id]
        if request.in_block and (step := self._last_step):
            if step.copied is not None:
                step.copied.synchronize()
                step.copied = None
            rows = np.array(request.in_block)
            request.in_block = []
            request.parts.append(_Part(request.seen - len(rows), [array[rows] for array in step.block.arrays]))

    def _add(self, chunk: Chunk) -> None:
        if chunk.request_id in self._answered or not (marked := REQUEST_ID.fullmatch(chunk.request_id)):
            return
        if chunk.copied is not None:
            chunk.copied.synchronize()
        tensors = chunk.token_ids, chunk.aux, chunk.final
        new = _Unfinished(int(marked["prompt"]), int(marked["rows"]), [(t.dtype, t.shape[1:]) for t in tensors])
        request = self._unfinished.setdefault(chunk.request_id, new)
        if request.seen < chunk.start:
            raise ValueError(
                f"rows {request.seen} to {chunk.start - 1} were never computed, as after a prefix-cache hit"
            )
        self._gather(chunk.request_id)
        # A retracted request is prefilled again from some earlier row, and the new rows replace the old.
        while request.parts and request.parts[-1].start >= chunk.start:
            request.parts.pop()
        arrays = list(map(_as_bytes, tensors))
        # One that generates does so for minutes, and must not keep its whole batch's pinned memory.
        request.parts.append(_Part(chunk.start, arrays if request.rows else [array.copy() for array in arrays]))
        request.seen = chunk.start + len(chunk.aux)
        request.touched = time.monotonic()
        self._publish_if_whole(chunk.request_id)

    def _publish_if_whole(self, request_id: str) -> None:
        request = self._unfinished[request_id]
        if not 0 < request.rows <= request.seen:
            return
        self._gather(request_id)
        del self._unfinished[request_id]
        self._answered[request_id] = time.monotonic()
        size = sum(array.nbytes for part in request.parts for array in part.arrays)
        self._count(size)
        self._writers.submit(self._write_states, request_id, request, size)

    def _write_states(self, request_id: str, request: _Unfinished, size: int) -> None:
        try:
            parts = [part for part in request.parts if part.start < request.rows]
            ends = [part.start for part in parts[1:]] + [request.rows]
            tensors = {}
            first_rows = {"token_ids": 0, "aux": 0, "final": request.prompt_length - 1}
            for index, (name, first) in enumerate(first_rows.items()):
                pieces = [
                    part.arrays[index][max(0, first - part.start) : end - part.start]
                    for part, end in zip(parts, ends, strict=True)
                ]
                tensors[name] = *request.layouts[index], pieces
            self._publish(request_id + STATES_SUFFIX, lambda path: save_pieces(tensors, path))
        except Exception as error:
            self._write_error(request_id, str(error))
        finally:
            self._count(-size)

    def _publish(self, name: str, write: Callable[[Path], object]) -> None:
        self._folder.mkdir(0o770, parents=True, exist_ok=True)
        partial = self._folder / f"{name}.partial"
        try:
            write(partial)
            share_with_folder(partial)
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)


def save_pieces(tensors: dict[str, tuple[torch.dtype, torch.Size, list[np.ndarray]]], path: Path) -> None:
    """Writes a safetensors file from each tensor's type, row shape and pieces. The library would need a copy."""
    header = {}
    end = 0
    buffers = []
    for name, (dtype, row_shape, pieces) in tensors.items():
        offsets = [end, end + sum(piece.nbytes for piece in pieces)]
        end = offsets[1]
        header[name] = {"dtype": _DTYPES[dtype], "shape": [sum(map(len, pieces)), *row_shape], "data_offsets": offsets}
        buffers += [piece.reshape(-1).data for piece in pieces if piece.size]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    left = deque([memoryview(len(text).to_bytes(8, "little") + text), *buffers])
    with path.open("wb", buffering=0) as file:
        while left:
            written = os.writev(file.fileno(), list(islice(left, _MOST_BUFFERS)))
            while left and written >= len(left[0]):
                written -= len(left.popleft())
            if written:  # Linux writes at most 2 GB in one call.
                left[0] = left[0][written:]


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Gives a view of [rows, ...] as [rows, bytes], since NumPy has no bf16."""
    return tensor.contiguous().view(len(tensor), -1).view(torch.uint8).numpy()


def _on_host(tensor: torch.Tensor, encode: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Starts to copy the rows, and encodes some at a time on their way."""
    at_once = max(1, _VALUES_AT_ONCE // tensor[0].numel())
    pieces = map(encode, tensor.split(at_once))
    first = next(pieces)
    host = torch.empty(len(tensor), *first.shape[1:], dtype=first.dtype, pin_memory=tensor.is_cuda)
    for rows, piece in zip(host.split(at_once), chain([first], pieces), strict=True):
        rows.copy_(piece, non_blocking=True)
    return host


def _record_event(tensor: torch.Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


def capture_forward(writer: SpoolWriter, output: Any, batch: Any, *, decoding: bool = False) -> None:
    """Queues the marked requests' rows of one forward pass. `batch` is SGLang's `ForwardBatch`.

    CUDA graphs reuse the output's buffers. A copy on the same stream ends before that, and blocks nobody.
    """
    lengths = batch.seq_lens_cpu.tolist() if decoding else list(map(int, batch.extend_seq_lens_cpu))
    lengths = lengths[: len(batch.rids)]
    rows = len(lengths) if decoding else sum(lengths)
    aux, final = getattr(output, "hidden_states", None), getattr(output, "last_hidden_states", None)
    encode = quantized if writer.in_int8 else torch.Tensor.detach
    if aux is None or final is None:
        _report_all(writer, batch, "the server gives no aux states; start it with --enable-return-aux-hidden-states")
    elif min(len(aux), len(final)) < rows:
        _report_all(writer, batch, "this rank holds only a part of the batch's rows, as under context parallelism")
    elif decoding:
        writer.put_step(list(batch.rids), lengths, (batch.input_ids[:rows], encode(aux[:rows]), encode(final[:rows])))
    else:
        ids = _on_host(batch.input_ids[:rows], torch.Tensor.detach)
        aux, final = _on_host(aux[:rows], encode), _on_host(final[:rows], encode)
        copied = _record_event(batch.input_ids)
        end = 0
        for rid, start, length in zip(batch.rids, batch.extend_prefix_lens_cpu, lengths, strict=False):
            own = slice(end, end + length)
            end += length
            if writer.serves(rid):
                writer.put(Chunk(rid, int(start), ids[own], aux[own], final[own], copied))


def _report_all(writer: SpoolWriter, batch: Any, fault: str) -> None:
    for rid in filter(writer.serves, batch.rids):
        writer.report(rid, fault)


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    spool = os.environ.get(SPOOL_VARIABLE)
    if not spool:
        return
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    writers: dict[bool, SpoolWriter] = {}

    def after_forward(result: Any, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        if runner.is_draft_worker:
            return
        for in_int8 in set(map(asks_for_int8, filter(REQUEST_ID.fullmatch, forward_batch.rids or ()))):
            writer = writers[in_int8] = writers.get(in_int8) or SpoolWriter(Path(spool), in_int8=in_int8)
            try:
                # Under tensor parallelism, every rank of a group holds the same states.
                if importlib.import_module("sglang.srt.runtime_context").get_parallel().attn_tp_rank == 0:
                    is_decoding = forward_batch.forward_mode.is_decode()
                    capture_forward(writer, result.logits_output, forward_batch, decoding=is_decoding)
            except torch.OutOfMemoryError:
                _report_all(writer, forward_batch, "the server's GPU ran out of memory; lower --mem-fraction-static")
            except Exception as error:  # A change in SGLang's internals must not take the server down.
                _report_all(writer, forward_batch, f"the plugin does not fit this version of SGLang: {error!r}")

    def after_idling(*_: object, **__: object) -> None:
        for writer in writers.values():
            writer.give_way()

    for method, hook in (
        ("model_executor.model_runner.ModelRunner.forward", after_forward),
        ("managers.scheduler.Scheduler.on_idle", after_idling),
    ):
        hooks.HookRegistry.register(f"sglang.srt.{method}", hook, hooks.HookType.AFTER)
