"""The target's files, on the hub or in a folder."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from draftmill.errors import EngineError, first_line
from draftmill.folders import cache_folder
from draftmill.hashing import digest, file_checksum
from draftmill.progress import track


def fetch(model: str, revision: str | None, name: str) -> Path | None:
    """One file of the model, downloaded if need be; None if it has no such file."""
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
        raise EngineError(
            f"can't reach the hub for {name} of {model}; set HF_HUB_OFFLINE=1 to trust the cache"
        ) from error
    except EntryNotFoundError:
        return None
    except OSError as error:
        raise EngineError(f"can't download {name} of {model}: {first_line(error)}") from error


def is_at_hand(model: str, revision: str | None, name: str) -> bool:
    """Whether the file can be read without the hub."""
    if Path(model).is_absolute():
        return Path(model, name).is_file()
    return isinstance(try_to_load_from_cache(model, name, revision=revision), str)


def folder_revision(folder: Path) -> str:
    """A digest of the config and every weight, so that new weights in an old folder are noticed."""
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
                    cache.mkdir(parents=True, exist_ok=True)
                    notes[file].write_text(known[file])
                meter.advance()
    return [known[file] for file in files]
