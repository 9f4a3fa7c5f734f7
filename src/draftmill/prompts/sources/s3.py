"""An object, prefix or glob on S3."""

import glob
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import IO, Any, cast

from draftmill.errors import DataError, SourceUnreachableError, first_line
from draftmill.prompts.sources.files import RemoteFile, SourceFile
from draftmill.prompts.sources.layout import CARD_FILE, choose_files, find_passed_over, matching, parse_card
from draftmill.recipe import DatasetSettings
from draftmill.store.files import S3_SCHEME, download, is_transient, s3_filesystem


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
            raise DataError(f"nothing matches {dataset.source}")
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
        raise DataError(f"{what}no such bucket, object or prefix") from error
    except Exception as error:  # botocore's errors share no base class with the file system's.
        raise (SourceUnreachableError if is_transient(error) else DataError)(what + first_line(error)) from error
