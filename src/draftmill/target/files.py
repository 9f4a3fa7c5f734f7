"""The target's files, on the hub or in a folder."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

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
    except EntryNotFoundError:
        return None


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
