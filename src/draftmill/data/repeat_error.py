"""How much the engine's own extractions of one sample differ. Kernels that add in any order can change the routing."""

import logging
from collections.abc import Sequence

from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import IntegrityError
from draftmill.integrity.second_pass import MAX_MEASURED_TOLERANCE, REPEAT_ERROR_MARGIN, errors_by_layer, tolerance_for
from draftmill.recipe import ValidationSettings

logger = logging.getLogger(__name__)

REPEAT_ERROR = "repeat_error"
"""Its key in the stats of the extract and validate artifacts."""


def measure_repeat_error(engine: Engine, requests: Sequence[ExtractionRequest], layers: Sequence[int]) -> float:
    """Extracts the samples together, as the stage does, and then each alone, as the second pass does."""
    together = {result.sample_id: result for result in engine.extract([requests], layers)}
    errors = [0.0]
    for request in requests:
        first, (again,) = together[request.sample_id], engine.extract([[request]], layers)
        if not isinstance(first, Refusal) and not isinstance(again, Refusal):
            errors += errors_by_layer(first, again, len(layers))
    return max(errors)


def check_repeat_error(error: float, settings: ValidationSettings) -> None:
    """Refuses an engine whose sound states would fail the second pass."""
    tolerance = tolerance_for(settings.max_state_error, error)
    if REPEAT_ERROR_MARGIN * error > max(MAX_MEASURED_TOLERANCE, settings.max_state_error):
        raise IntegrityError(
            f"two extractions of one sample differ by {error:.0%}, so wrong states could not be told from sound ones. "
            "Start SGLang with --enable-deterministic-inference, or set validation.second_pass to 0"
        )
    if tolerance > settings.max_state_error:
        logger.info("The engine's extractions differ by %.3f, so the second pass allows %.3f", error, tolerance)
