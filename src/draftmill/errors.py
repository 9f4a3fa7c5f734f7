"""Failures that a user can act on. The command line prints each as one line, with no traceback."""


class DraftmillError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class RecipeError(DraftmillError):
    """A mistake in a recipe. The message starts with the key."""


class DrafterFormatError(RecipeError):
    """A saved drafter has something that can't be reproduced, or that an engine would ignore."""


class DataError(DraftmillError):
    """The prompts, or the samples made from them, can't be used."""


class NothingToReadError(DataError):
    """A source has no files, or no rows but those that are filtered out."""


class SourceUnreachableError(DataError, ConnectionError):
    """A fault of S3 or the hub that may pass, so the task is retried."""


class StoreError(DraftmillError):
    """The store can't be read or written."""


class StoreUnreachableError(StoreError, ConnectionError):
    """A fault that may pass, so the task is retried."""


class NewerFormatError(StoreError):
    """A later release of draftmill wrote this."""


class DamagedRecordError(StoreError):
    """A recipe's pointer, or another of its records, can't be read."""


class DamagedShardError(StoreError):
    """A shard is not what its manifest says."""

    def __init__(self, message: str, code: str = "unreadable_shard") -> None:
        super().__init__(message)
        self.code = code


class IntegrityError(DataError):
    """Too many samples failed validation. Trying again would find the same."""


class EngineError(DraftmillError):
    """The target model could not be run."""


class HubUnreachableError(EngineError, ConnectionError):
    """A download of the target failed in a way that may pass, so the task is retried."""


class TrainingError(DraftmillError):
    """Training can't go on."""


class ServingGateError(DraftmillError):
    """A server does not get from the export what the trained drafter gives."""


class BelowRequirementError(DraftmillError):
    """The run is finished, but its drafter misses a figure of the recipe's `require`."""


class WorkerLostError(DraftmillError, ConnectionError):
    """A process that had part of the work died, so the task is retried."""


class StoppedError(DraftmillError):
    """The run was interrupted, so this piece of work gave up."""


def first_line(error: BaseException) -> str:
    """Gives a library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
