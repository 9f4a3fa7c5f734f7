"""Finding a dataset's files: in a file, folder or glob on this machine or on S3, or else on the hub."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, cast

from draftmill.errors import DataError, NothingToReadError, SourceUnreachableError, first_line
from draftmill.prompts.sources.files import RemoteFile, Source, SourceFile
from draftmill.prompts.sources.layout import CARD_FILE, choose_files, find_passed_over, matching, parse_card
from draftmill.recipe import DatasetSettings
from draftmill.recipe.datasets import HUB_SCHEME
from draftmill.runtime.hashing import file_checksum
from draftmill.store.files import S3_SCHEME, download, is_transient, s3_filesystem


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
    raise NothingToReadError(f"{'nothing matches' if glob.has_magic(pattern) else 'no such file:'} {source}")


class S3Source:
    is_remote = True

    def __init__(self, dataset: DatasetSettings) -> None:
        self._fs = s3_filesystem()
        self.passed_over: list[str] = []
        with _explained(f"can't list {dataset.source}: "):
            self._objects = self._find(dataset)

    def files(self) -> list[SourceFile]:
        return [
            SourceFile(name, S3_SCHEME + info["name"], partial(self._open, info))
            for name, info in self._objects.items()
        ]

    def identity(self) -> Any:
        return [[name, info["ETag"].strip('"'), info["size"]] for name, info in self._objects.items()]

    def _find(self, dataset: DatasetSettings) -> dict[str, dict[str, Any]]:
        path = dataset.source.removeprefix(S3_SCHEME).rstrip("/")
        if self._fs.isfile(path):
            return {"": self._fs.info(path)}
        folder = "/".join(takewhile(lambda part: not glob.has_magic(part), path.split("/")))
        self._fs.ls(folder)  # `find` hides a wrong key or bucket.
        found = {posixpath.relpath(key, folder): info for key, info in self._fs.find(folder, detail=True).items()}
        names = sorted(name for name, info in found.items() if not info["name"].endswith("/"))
        if folder == path:
            card = parse_card(self._fs.cat_file(f"{folder}/{CARD_FILE}")) if CARD_FILE in names else {}
            chosen = choose_files(names, card, dataset, default_split=None)
            names, self.passed_over = chosen, find_passed_over(names, chosen, card, dataset)
        elif not (names := matching(names, posixpath.relpath(path, folder))):
            raise NothingToReadError(f"nothing matches {dataset.source}")
        return {name: found[name] for name in names}

    def _open(self, info: dict[str, Any]) -> IO[bytes]:
        fetch = partial(download, self._fs, info["name"])
        return cast(IO[bytes], RemoteFile(info["size"], fetch, partial(_explained, "")))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError as error:
        raise NothingToReadError(f"{what}no such bucket, object or prefix") from error
    except Exception as error:  # botocore's errors share no base class with the file system's.
        raise (SourceUnreachableError if is_transient(error) else DataError)(what + first_line(error)) from error


def resolve_source(dataset: DatasetSettings) -> Source:
    """Finds the files or the commit, and reads no rows. The remote kinds are slow to import."""
    if dataset.source.startswith(HUB_SCHEME):
        from draftmill.prompts.sources.hub import HubSource

        return HubSource(dataset)
    if "://" in dataset.source:
        from draftmill.prompts.sources.resolve import S3Source

        return S3Source(dataset)
    return DiskSource(dataset)
