"""The figures below which a job fails."""

from pydantic import Field

from draftmill.recipe.base import Settings


class RequirementSettings(Settings):
    """A run that misses one of these fails at its end, and keeps all that it built."""

    tau: float | None = Field(None, ge=1)
    """The least held-out acceptance length of the best drafter that the run hands over."""
    speed_up: float | None = Field(None, gt=0)
    """The least speed over plain decoding, as measured at `evaluation.served_concurrency`."""
