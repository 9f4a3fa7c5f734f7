"""The SGLang plugin that writes hidden states to a spool folder. It runs inside SGLang's scheduler process.

It imports nothing of draftmill, because the launcher hands SGLang a copy of this one file.

A request is marked by its id, which says how many rows it has. It gets `<id>.safetensors` when all have been seen, or
`<id>.error` if one can't be. Either appears whole.
"""

import importlib
import logging
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

logger = logging.getLogger(__name__)

SPOOL_VARIABLE = "DRAFTMILL_SPOOL"
STATES_SUFFIX, ERROR_SUFFIX = ".safetensors", ".error"
# The 1 is the version of the spool's format. No id that matches can name a path outside the spool.
REQUEST_ID = re.compile(r"draftmill1-[0-9a-f]{32}-(?P<prompt>[1-9][0-9]{0,8})-(?P<rows>[1-9][0-9]{0,8})")

MAX_QUEUED_BYTES = 4 << 30
ABANDONED_SECONDS = 1800


def request_id(prompt_length: int, rows: int) -> str:
    return f"draftmill1-{uuid.uuid4().hex}-{prompt_length}-{rows}"


@dataclass
class Chunk:
    """The rows of one request in one forward pass."""

    request_id: str
    start: int
    token_ids: torch.Tensor  # [rows]
    aux: torch.Tensor  # [rows, 3 * hidden]
    final: torch.Tensor  # [rows, hidden]
    copied: torch.cuda.Event | None = None

    @property
    def size(self) -> int:
        return self.aux.nbytes + self.final.nbytes


@dataclass
class _Unfinished:
    parts: list[Chunk] = field(default_factory=list)
    touched: float = 0.0


class SpoolWriter:
    """Joins chunks and writes files on a thread of its own. `put` blocks while that thread is too far behind."""

    def __init__(self, folder: Path, max_queued_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._folder = folder
        self._max_queued_bytes = max_queued_bytes
        self._queue: deque[Chunk] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._unfinished: dict[str, _Unfinished] = {}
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
        logger.error("draftmill could not capture %s: %s", request_id, reason)
        try:
            self._publish(request_id + ERROR_SUFFIX, lambda path: path.write_text(reason))
        except OSError:
            logger.exception("draftmill can't write to its spool")

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                chunk = self._queue[0]
            try:
                self._add(chunk)
            except Exception as error:  # If this thread died, the scheduler would block on it for good.
                self._unfinished.pop(chunk.request_id, None)
                self.report(chunk.request_id, str(error))
            with self._changed:
                self._queued_bytes -= self._queue.popleft().size
                self._changed.notify_all()

    def _add(self, chunk: Chunk) -> None:
        marked = REQUEST_ID.fullmatch(chunk.request_id)
        if not marked or chunk.start >= int(marked["rows"]):  # Overlap scheduling can run one row too many.
            return
        prompt_length, rows = int(marked["prompt"]), int(marked["rows"])
        if chunk.copied is not None:
            chunk.copied.synchronize()

        now = time.monotonic()
        # Nothing tells us of a request that was aborted between two chunks.
        self._unfinished = {rid: u for rid, u in self._unfinished.items() if now - u.touched < ABANDONED_SECONDS}
        request = self._unfinished.setdefault(chunk.request_id, _Unfinished())
        request.touched = now
        # A retracted request is prefilled again from some earlier row, and the new rows replace the old.
        parts = request.parts = [part for part in request.parts if part.start < chunk.start]
        seen = parts[-1].start + len(parts[-1].aux) if parts else 0
        if seen < chunk.start:
            raise ValueError(f"rows {seen} to {chunk.start - 1} were never computed, as after a prefix-cache hit")
        parts.append(chunk)
        if chunk.start + len(chunk.aux) < rows:
            return

        del self._unfinished[chunk.request_id]
        ends = [part.start for part in parts[1:]] + [rows]
        tensors = {
            name: torch.cat([getattr(part, name)[: end - part.start] for part, end in zip(parts, ends, strict=True)])
            for name in ("token_ids", "aux", "final")
        }
        tensors["final"] = tensors["final"][prompt_length - 1 :]
        self._publish(chunk.request_id + STATES_SUFFIX, lambda path: safetensors.torch.save_file(tensors, path))

    def _publish(self, name: str, write: Callable[[Path], object]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f"{name}.partial"
        try:
            write(partial)
            partial.chmod(0o644)  # The worker is often another user. The folder's mode decides who may read.
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)


def capture_forward(writer: SpoolWriter, output: Any, batch: Any) -> None:
    """Queue the marked requests' rows of one prefill. `batch` is SGLang's `ForwardBatch`."""
    aux, final = getattr(output, "hidden_states", None), getattr(output, "last_hidden_states", None)
    end = 0
    for rid, start, length in zip(batch.rids, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False):
        rows = slice(end, end := end + int(length))
        if not REQUEST_ID.fullmatch(rid):
            continue
        if aux is None or final is None:
            writer.report(rid, "the server gives no aux states; start it with --enable-return-aux-hidden-states")
        elif min(len(aux), len(final)) < end:
            writer.report(rid, "this rank holds only a part of the batch's rows, as under context parallelism")
        else:
            # CUDA graphs reuse these buffers. A copy on the same stream ends before that, and blocks nobody.
            copies = [tensor[rows].to("cpu", non_blocking=True, copy=True) for tensor in (batch.input_ids, aux, final)]
            copied = torch.cuda.current_stream(aux.device).record_event() if aux.is_cuda else None
            writer.put(Chunk(rid, int(start), copies[0], copies[1], copies[2], copied))


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    if not (spool := os.environ.get(SPOOL_VARIABLE)):
        return
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    writer: SpoolWriter | None = None

    def after_forward(result: Any, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        nonlocal writer
        # A marked request asks for no new tokens, so all its rows come from prefills.
        if forward_batch.forward_mode.is_decode() or runner.is_draft_worker:
            return
        if not (marked := [rid for rid in forward_batch.rids or () if REQUEST_ID.fullmatch(rid)]):
            return
        writer = writer or SpoolWriter(Path(spool))
        try:
            # Under tensor parallelism, every rank of a group holds the same states.
            if importlib.import_module("sglang.srt.runtime_context").get_parallel().attn_tp_rank == 0:
                capture_forward(writer, result.logits_output, forward_batch)
        except Exception as error:  # A change in SGLang's internals must not take the server down.
            for rid in marked:
                writer.report(rid, f"the plugin does not fit this version of SGLang: {error!r}")

    hooks.HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward", after_forward, hooks.HookType.AFTER
    )
