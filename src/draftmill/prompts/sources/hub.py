"""A dataset on the Hugging Face hub, at one commit. Its files are read in ranges, and never saved."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, Any, cast

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from draftmill.errors import DataError, SourceUnreachableError, first_line
from draftmill.prompts.sources.files import RemoteFile, SourceFile
from draftmill.prompts.sources.layout import choose_files
from draftmill.recipe import DatasetSettings
from draftmill.recipe.datasets import HUB_SCHEME

TIMEOUT_SECONDS = 120


class HubSource:
    is_remote = True

    def __init__(self, dataset: DatasetSettings) -> None:
        self._dataset = dataset
        self.passed_over: list[str] = []  # A set's card, or the hub's own rules, say which of its files are data.
        self._repo = dataset.source.removeprefix(HUB_SCHEME)
        # A pinned commit lets a cached run go on without the hub.
        pinned = re.fullmatch(r"[0-9a-f]{40}", dataset.revision or "")
        self._commit: str = pinned[0] if pinned else self._info.sha

    def files(self) -> list[SourceFile]:
        sizes = {file.rfilename: file.size for file in self._info.siblings}
        card = self._info.card_data.to_dict() if self._info.card_data else {}
        return [
            SourceFile(name, f"{self._dataset.source}/{name}", partial(self._open, name, sizes[name]))
            for name in choose_files(sorted(sizes), card, self._dataset, default_split="train")
        ]

    def identity(self) -> Any:
        chosen = self._dataset.model_dump(include={"config", "split", "files"})
        return {"hub": self._repo, "commit": self._commit, **chosen}

    @cached_property
    def _info(self) -> Any:
        with self._explained():
            return HfApi().dataset_info(
                self._repo, revision=self._dataset.revision, files_metadata=True, timeout=TIMEOUT_SECONDS
            )

    def _open(self, name: str, size: int) -> IO[bytes]:
        url = hf_hub_url(self._repo, name, repo_type="dataset", revision=self._commit)

        def fetch(start: int, end: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            response = http_backoff("GET", url, headers=headers, timeout=TIMEOUT_SECONDS)
            hf_raise_for_status(response)
            # A mirror may ignore the range.
            return bytes(response.content if response.status_code == 206 else response.content[start:end])

        return cast(IO[bytes], RemoteFile(size, fetch, self._explained))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RevisionNotFoundError:
            raise DataError(f"{self._repo} has no revision {self._dataset.revision}") from None
        except GatedRepoError:
            raise DataError(f"{self._repo} is gated; accept its terms on the hub, and set HF_TOKEN") from None
        except RepositoryNotFoundError:
            raise DataError(
                f"{self._repo} is neither a file nor a dataset on the hub; for a private one, set HF_TOKEN"
            ) from None
        except Exception as error:  # The hub's client raises its HTTP library's errors, which share no base class.
            status = getattr(getattr(error, "response", None), "status_code", None)
            lasting = constants.HF_HUB_OFFLINE or (status is not None and status < 500 and status != 429)
            # Not the error's text: after a redirect, its URL holds a signature.
            cause = f"HTTP {status}" if status else first_line(error).partition("?")[0]
            raise (DataError if lasting else SourceUnreachableError)(
                f"can't get {self._repo} from the hub: {cause}"
            ) from None
