"""The files that the capture plugin writes."""

import shutil

import safetensors.torch
from torch import Tensor

from draftmill.engines.server.host import MAX_BYTES_PER_SERVER, SHARED_MEMORY
from draftmill.engines.server.spool import CaptureError, Spool, copied
from draftmill.engines.sglang.capture import ERROR_SUFFIX, REQUEST_ID, ROWS_SUFFIX, STATES_SUFFIX, share_with_folder
from draftmill.errors import EngineError

_SHARE_LEFT_FREE = 0.6
"""The states that are still on their way may take up to half of the spool."""


class SGLangSpool(Spool):
    def announce_rows(self, request_id: str, rows: int) -> None:
        """Tells the plugin how many rows a request has generated. It then writes the states."""
        partial = self.folder / f"{request_id}{ROWS_SUFFIX}.partial"
        try:
            partial.write_text(str(rows))
            share_with_folder(partial)
            partial.replace(partial.with_suffix(""))
        except OSError as error:
            raise EngineError(f"engine.spool: can't write to {self.folder}: {error.strerror}") from error

    def discard(self, request_id: str) -> None:
        self._delete(request_id + suffix for suffix in (STATES_SUFFIX, ERROR_SUFFIX, ROWS_SUFFIX))

    def close(self) -> None:
        """The plugin writes only what was asked for, so nothing is left."""

    def _is_finished(self, request_id: str) -> bool:
        return not self._names().isdisjoint((request_id + STATES_SUFFIX, request_id + ERROR_SUFFIX))

    def _read(self, request_id: str, prompt_length: int) -> dict[str, Tensor]:
        states_file = self.folder / (request_id + STATES_SUFFIX)
        if not states_file.exists():
            raise CaptureError((self.folder / (request_id + ERROR_SUFFIX)).read_text(errors="replace")[:500])
        mapped = safetensors.torch.load_file(states_file)
        return mapped if self._can_spare_files() else {name: copied(tensor) for name, tensor in mapped.items()}

    def _can_spare_files(self) -> bool:
        """Tells whether a file can serve as the states' own memory. It then counts as used until they are stored."""
        if not self.folder.is_relative_to(SHARED_MEMORY):
            return False
        total, _, free = shutil.disk_usage(self.folder)
        return free > max(3 * MAX_BYTES_PER_SERVER, _SHARE_LEFT_FREE * total)

    def _is_ours(self, name: str) -> bool:
        return bool(REQUEST_ID.fullmatch(name.split(".")[0]))
