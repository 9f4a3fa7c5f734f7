"""The target's files, on the hub or in a folder."""

import errno
from contextlib import suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from draftmill.errors import EngineError, HubUnreachableError, first_line
from draftmill.runtime.folders import cache_folder, make_folder, write_file
from draftmill.runtime.hashing import digest, file_checksum
from draftmill.runtime.progress import track


def fetch(model: str, revision: str | None, name: str) -> Path | None:
    """Gives one file of the model, downloaded if need be, or None if it has no such file."""
    if Path(model).is_absolute():
        path = Path(model, name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404:  # A mirror's 404 lacks the hub's header for a missing file.
            return None
        # Not cached, and the hub didn't answer. Taking that for "no such file" could drop stop tokens silently.
        if constants.HF_HUB_OFFLINE or try_to_load_from_cache(model, name, revision=revision) is _CACHED_NO_EXIST:
            return None
        raise HubUnreachableError(
            f"can't reach the hub for {name} of {model}; set HF_HUB_OFFLINE=1 to trust the cache"
        ) from error
    except EntryNotFoundError:
        return None
    except Exception as error:  # Those of the hub's HTTP client share no base class with its own.
        raise hub_failure(f"can't download {name} of {model}", error) from error


def hub_failure(what: str, error: Exception) -> EngineError:
    """A refusal lasts, and so does a fault of this machine's disk. Anything else may pass."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_refusal = status is not None and status < 500 and status not in (408, 429)
    is_local = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
    lasts = is_refusal or is_local or isinstance(error, ValueError) or constants.HF_HUB_OFFLINE
    return (EngineError if lasts else HubUnreachableError)(f"{what}: {first_line(error)}")


def is_at_hand(model: str, revision: str | None, name: str) -> bool:
    """Tells whether the file can be read without the hub."""
    if Path(model).is_absolute():
        return Path(model, name).is_file()
    return isinstance(try_to_load_from_cache(model, name, revision=revision), str)


def lacks_weights(model: str) -> bool:
    return Path(model).is_absolute() and not any(Path(model).glob("*.safetensors"))


def folder_revision(folder: Path) -> str:
    """Gives a digest of the config and every weight, so that new weights in an old folder are noticed."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    return digest(dict(zip((file.name for file in files), _remembered_checksums(files), strict=True)))


def _remembered_checksums(files: list[Path]) -> list[str]:
    """Half a terabyte is read once on a machine, and not on every run."""
    cache = cache_folder("checksums")
    notes = {}
    for file in files:
        status = file.stat()
        notes[file] = cache / digest(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    known = {file: note.read_text() for file, note in notes.items() if note.is_file() and note.stat().st_size}
    if unknown := [file for file in files if file not in known]:
        with track("checksum the target", "files", len(unknown)) as meter:
            for file in unknown:
                known[file] = file_checksum(file)
                with suppress(OSError):  # A read-only home only costs time.
                    make_folder(cache)
                    write_file(notes[file], known[file].encode())
                meter.advance()
    return [known[file] for file in files]
