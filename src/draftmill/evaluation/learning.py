"""Whether more epochs or more data would help, from the validation curve."""

from draftmill.samples.stats import training_stats
from draftmill.store import Artifact

NOTABLE_GAIN = 0.01
LEAST_LEARNT_TAU = 1.05
FEWEST_STEPS = 100
"""The rate falls to 0 at the end of any training, so a short one ends on a flat curve with much still to learn."""


def has_converged(trained: Artifact) -> bool | None:
    """Gives None if there is no validation curve to tell by."""
    return _judge_curve(trained)[0]


def learning_advice(trained: Artifact) -> str | None:
    return _judge_curve(trained)[1] if training_stats(trained)["steps"] else None


def _judge_curve(trained: Artifact) -> tuple[bool | None, str]:
    """Gives whether the training has converged, and the advice that follows."""
    validation = training_stats(trained).get("validation")
    if not validation:
        return None, "No samples were kept for validation, so nothing shows whether more epochs would help."
    taus = {each["epoch"]: each["tau"] for each in validation["by_epoch"]}
    last = max(taus)
    best = validation["best_epoch"]
    if taus[best] < LEAST_LEARNT_TAU:
        return None, f"Validation τ is only {taus[best]:.2f}, so it has learnt next to nothing; it needs more prompts."
    more_data = "More data is the likelier gain, and `draftmill scaling` measures it."
    if last - 1 not in taus:
        return None, "One epoch gives no validation curve; train for two or more to see whether more would help."
    gain = taus[last] / taus[last - 1] - 1
    if best == last and gain > NOTABLE_GAIN:
        return False, f"Validation τ still rose by {gain:.1%} in the last epoch, so more epochs would probably help."
    steps = training_stats(trained)["steps"]
    if steps < FEWEST_STEPS:
        return None, f"Validation τ levelled off, but {steps} steps are too few to show that more would not help."
    if best < last:
        return True, f"Validation τ peaked at epoch {best} of {last}, so more epochs would not help. {more_data}"
    flat = f"Validation τ rose by only {gain:.1%} in the last epoch, so more epochs would help little."
    return True, f"{flat} {more_data}"
