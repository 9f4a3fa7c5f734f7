"""Starting SGLang, with the capture plugin."""

import os
import shutil
from pathlib import Path

from draftmill import __version__
from draftmill.engines.server.launcher import LaunchedServer
from draftmill.engines.sglang import capture
from draftmill.engines.sglang.command import PROGRAM, model_flags

_TOO_SMALL = "Its memory fraction is too small: take --mem-fraction-static out of engine.launch.args, or raise it"
_REMEDIES = (
    (r"Raise --mem-fraction-static above ([\d.]+\d)", rf"{_TOO_SMALL} well above \1"),
    # A server that goes on with a small pool warns with "raise" in lower case, which is no cause of its death.
    (r"(increase|Raise) --mem-fraction-static", _TOO_SMALL),
    (r"memory capacity is unbalanced", "Other processes hold memory on some of its GPUs: end them"),
    (
        r"CUDA out of memory|OutOfMemoryError",
        "It ran out of GPU memory: lower --mem-fraction-static in engine.launch.args",
    ),
    (r"No module named '?sglang\b", "Set engine.launch.python to the Python that has SGLang"),
)
_CRASH_DUMPS = ("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH")
"""SGLang takes our stop for a crash too. With these on, it holds the GPUs for 5 to 65 seconds more."""


class LaunchedSGLang(LaunchedServer):
    program = PROGRAM
    remedies = _REMEDIES

    def _arguments(self) -> list[str]:
        return ["-m", "sglang.launch_server", *model_flags(self._target)]

    def _install_plugin(self, folder: Path) -> dict[str, str]:
        """The plugin is a distribution of one file, so that SGLang's environment needs nothing installed."""
        metadata = folder / f"draftmill_capture-{__version__}.dist-info"
        metadata.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(capture.__file__, folder / "draftmill_capture.py")
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: draftmill-capture\nVersion: {__version__}\n")
        # Under the name that pyproject.toml uses. SGLang runs one plugin of each name, should both be there.
        (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\ndraftmill = draftmill_capture:register\n")
        dumps = {name: os.environ.get(name, "0") for name in _CRASH_DUMPS}
        return dumps | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", capture.SPOOL_VARIABLE: str(self.spool)}
