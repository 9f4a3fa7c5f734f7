"""A file, folder or glob on this machine."""

import glob
import os
import re
from functools import partial
from pathlib import Path
from typing import IO, Any

from draftmill.errors import DataError
from draftmill.hashing import file_checksum
from draftmill.prompts.sources.files import SourceFile
from draftmill.prompts.sources.layout import CARD_FILE, choose_files, find_passed_over, parse_card
from draftmill.recipe import DatasetSettings


class DiskSource:
    is_remote = False

    def __init__(self, dataset: DatasetSettings) -> None:
        try:
            self._paths, self.passed_over = _find(dataset)
        except OSError as error:
            raise DataError(f"can't read {dataset.source}: {error.strerror}") from error
        # Python gives the bytes of a name that is not UTF-8 as surrogates, which no table or manifest can hold.
        if odd := next((path for name, path in self._paths.items() if re.search("[\udc80-\udcff]", name)), None):
            shown = os.fsencode(odd).decode(errors="backslashreplace")
            raise DataError(f"the name of {shown} is not UTF-8; rename the file")

    def files(self) -> list[SourceFile]:
        return [SourceFile(name, str(path), partial(_open, path)) for name, path in self._paths.items()]

    def identity(self) -> Any:
        try:
            # The suffix can decide how the bytes are read.
            return [[name or path.suffixes[-2:], file_checksum(path)] for name, path in self._paths.items()]
        except OSError as error:
            raise DataError(f"can't read {error.filename}: {error.strerror}") from error


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _find(dataset: DatasetSettings) -> tuple[dict[str, Path], list[str]]:
    """Gives the files to read, and the names of those that a folder has besides."""
    source = Path(dataset.source)
    if source.is_file():
        return {"": source}, []
    if source.is_dir():
        names = sorted(str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
        card = parse_card((source / CARD_FILE).read_bytes()) if CARD_FILE in names else {}
        chosen = choose_files(names, card, dataset, default_split=None)
        return {name: source / name for name in chosen}, find_passed_over(names, chosen, card, dataset)
    if source.exists():
        raise DataError(f"{source} is a pipe or a device, and a source is read more than once; save it as a file")
    # The folders above the pattern are taken literally: their names may hold brackets.
    folder = next(parent for parent in source.parents if parent.is_dir())
    pattern = os.path.relpath(source, folder)
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 (it skips hidden files)
    if found := {name: folder / name for name in names if (folder / name).is_file()}:
        return found, []
    raise DataError(f"{'nothing matches' if glob.has_magic(pattern) else 'no such file:'} {source}")
