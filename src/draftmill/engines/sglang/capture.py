"""The SGLang plugin that writes hidden states to a spool folder. It runs inside SGLang's scheduler process.

It imports nothing of draftmill, because the launcher hands SGLang a copy of this one file.

A request is marked by its id, which says how many rows it has. It gets `<id>.safetensors` when all have been seen, or
`<id>.error` if one can't be. Either appears whole. A request that generates has 0 rows in its id, as nobody knows them
yet. Once it has its answer, the client writes their number to `<id>.rows`.
"""

import importlib
import logging
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

logger = logging.getLogger(__name__)

SPOOL_VARIABLE = "DRAFTMILL_SPOOL"
STATES_SUFFIX, ERROR_SUFFIX, ROWS_SUFFIX = ".safetensors", ".error", ".rows"
# The 1 is the version of the spool's format. No id that matches can name a path outside the spool.
REQUEST_ID = re.compile(r"draftmill1-[0-9a-f]{32}-(?P<prompt>[1-9][0-9]{0,8})-(?P<rows>0|[1-9][0-9]{0,8})")

MAX_QUEUED_BYTES = 4 << 30
ABANDONED_SECONDS = 1800
_LOOK_SECONDS = 0.05


def request_id(prompt_length: int, rows: int = 0) -> str:
    return f"draftmill1-{uuid.uuid4().hex}-{prompt_length}-{rows}"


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
class _Unfinished:
    prompt_length: int
    rows: int
    parts: list[Chunk] = field(default_factory=list)
    touched: float = 0.0

    @property
    def seen(self) -> int:
        return self.parts[-1].start + len(self.parts[-1].aux) if self.parts else 0


class SpoolWriter:
    """Joins chunks and writes files on a thread of its own. `put` blocks while that thread is too far behind."""

    def __init__(self, folder: Path, max_queued_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._folder = folder
        self._max_queued_bytes = max_queued_bytes
        self._queue: deque[Chunk] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._unfinished: dict[str, _Unfinished] = {}
        self._answered: dict[str, float] = {}  # Overlap scheduling can bring one more row, and a failed request many.
        threading.Thread(target=self._write_forever, name="draftmill-spool", daemon=True).start()

    def put(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue or self._queued_bytes + chunk.size <= self._max_queued_bytes)
            self._queue.append(chunk)
            self._queued_bytes += chunk.size
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def report(self, request_id: str, reason: str) -> None:
        if request_id in self._answered:
            return
        self._answered[request_id] = time.monotonic()
        logger.error("draftmill could not capture %s: %s", request_id, reason)
        try:
            self._publish(request_id + ERROR_SUFFIX, lambda path: path.write_text(reason))
        except OSError:
            logger.exception("draftmill can't write to its spool")

    def _write_forever(self) -> None:
        looked = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue, _LOOK_SECONDS if self._unfinished else None)
                chunk = self._queue[0] if self._queue else None
            if chunk:
                with self._reporting(chunk.request_id):
                    self._add(chunk)
                with self._changed:
                    self._queued_bytes -= self._queue.popleft().size
                    self._changed.notify_all()
            if time.monotonic() - looked > _LOOK_SECONDS:
                self._look_for_ends()
                looked = time.monotonic()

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
            for path in self._folder.glob(f"*{ROWS_SUFFIX}"):
                if request := self._unfinished.get(path.stem):
                    with self._reporting(path.stem):
                        request.rows = int(path.read_text())
                        self._publish_if_whole(path.stem)

    def _add(self, chunk: Chunk) -> None:
        if chunk.request_id in self._answered or not (marked := REQUEST_ID.fullmatch(chunk.request_id)):
            return
        if chunk.copied is not None:
            chunk.copied.synchronize()
        request = self._unfinished.setdefault(chunk.request_id, _Unfinished(int(marked["prompt"]), int(marked["rows"])))
        request.touched = time.monotonic()
        # A retracted request is prefilled again from some earlier row, and the new rows replace the old.
        while request.parts and request.parts[-1].start >= chunk.start:
            request.parts.pop()
        if request.seen < chunk.start:
            raise ValueError(
                f"rows {request.seen} to {chunk.start - 1} were never computed, as after a prefix-cache hit"
            )
        # Copies, or one long request would keep the pinned memory of every batch that it was in.
        request.parts.append(
            Chunk(chunk.request_id, chunk.start, chunk.token_ids.clone(), chunk.aux.clone(), chunk.final.clone())
        )
        self._publish_if_whole(chunk.request_id)

    def _publish_if_whole(self, request_id: str) -> None:
        request = self._unfinished[request_id]
        if not 0 < request.rows <= request.seen:
            return
        parts = [part for part in request.parts if part.start < request.rows]
        ends = [part.start for part in parts[1:]] + [request.rows]
        tensors = {
            name: torch.cat([getattr(part, name)[: end - part.start] for part, end in zip(parts, ends, strict=True)])
            for name in ("token_ids", "aux", "final")
        }
        tensors["final"] = tensors["final"][request.prompt_length - 1 :]
        self._publish(request_id + STATES_SUFFIX, lambda path: safetensors.torch.save_file(tensors, path))
        del self._unfinished[request_id]
        self._answered[request_id] = time.monotonic()

    def _publish(self, name: str, write: Callable[[Path], object]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f"{name}.partial"
        try:
            write(partial)
            partial.chmod(0o644)  # The worker is often another user. The folder's mode decides who may read.
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)


def capture_forward(writer: SpoolWriter, output: Any, batch: Any, *, decoding: bool = False) -> None:
    """Queue the marked requests' rows of one forward pass. `batch` is SGLang's `ForwardBatch`."""
    if decoding:
        spans = [(length - 1, 1) for length in batch.seq_lens_cpu.tolist()]
    else:
        spans = [
            (int(start), int(n))
            for start, n in zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
        ]
    marked, end = [], 0
    for rid, (start, length) in zip(batch.rids, spans, strict=False):
        rows = slice(end, end := end + length)
        if REQUEST_ID.fullmatch(rid):
            marked.append((rid, start, rows))

    aux, final = getattr(output, "hidden_states", None), getattr(output, "last_hidden_states", None)
    if aux is None or final is None:
        fault = "the server gives no aux states; start it with --enable-return-aux-hidden-states"
    elif min(len(aux), len(final)) < end:
        fault = "this rank holds only a part of the batch's rows, as under context parallelism"
    else:
        # CUDA graphs reuse these buffers. A copy on the same stream ends before that, and blocks nobody.
        ids, aux, final = (t[:end].to("cpu", non_blocking=True, copy=True) for t in (batch.input_ids, aux, final))
        copied = torch.cuda.current_stream(batch.input_ids.device).record_event() if batch.input_ids.is_cuda else None
        for rid, start, rows in marked:
            writer.put(Chunk(rid, start, ids[rows], aux[rows], final[rows], copied))
        return
    for rid, _, _ in marked:
        writer.report(rid, fault)


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    if not (spool := os.environ.get(SPOOL_VARIABLE)):
        return
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    writer: SpoolWriter | None = None

    def after_forward(result: Any, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        nonlocal writer
        if runner.is_draft_worker:
            return
        if not (marked := [rid for rid in forward_batch.rids or () if REQUEST_ID.fullmatch(rid)]):
            return
        writer = writer or SpoolWriter(Path(spool))
        try:
            # Under tensor parallelism, every rank of a group holds the same states.
            if importlib.import_module("sglang.srt.runtime_context").get_parallel().attn_tp_rank == 0:
                capture_forward(
                    writer, result.logits_output, forward_batch, decoding=forward_batch.forward_mode.is_decode()
                )
        except Exception as error:  # A change in SGLang's internals must not take the server down.
            for rid in marked:
                writer.report(rid, f"the plugin does not fit this version of SGLang: {error!r}")

    hooks.HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward", after_forward, hooks.HookType.AFTER
    )
