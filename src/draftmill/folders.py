"""Where draftmill keeps what belongs to a machine and not to a store."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftmill", name)
