"""What would most improve a run's drafters, for the closing summary and the report."""

from collections.abc import Sequence

from draftmill.evaluation.learning import has_converged
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import answer_stats
from draftmill.store import Artifact

_FEW_SAMPLES = 2000


def cut_off_warning(datasets: Sequence[DatasetChain]) -> str | None:
    """Warns if most answers did not end by themselves."""
    stats = [answer_stats(data.generations) for data in datasets if data.find("generate")]
    cut_off, stopped = (sum(each[key] for each in stats) for key in ("cut_off", "stopped"))
    if cut_off <= stopped:
        return None
    return (
        f"{cut_off:,} of {cut_off + stopped:,} answers were cut off before the model had finished, so the drafter "
        "learns mostly how answers begin, and is measured on that."
    )


def next_steps(datasets: Sequence[DatasetChain], trained: Sequence[Artifact], *, has_speed: bool) -> list[str]:
    """Lists at least one step. Those that change the data come first, since they make the later ones stale."""
    if not trained:
        return ["Run the recipe to its end, with a trained drafter among its drafters."]
    steps = []
    learnt = [each for each in trained if each.manifest.rows]  # A saved drafter may only have been measured.
    if cut_off_warning(datasets):
        steps.append("Raise generation.max_new_tokens, so that most answers end by themselves.")
    samples = min((each.manifest.rows for each in learnt), default=_FEW_SAMPLES)
    if samples < _FEW_SAMPLES:
        steps.append(f"Add prompts: {samples:,} training samples are few, and a good drafter takes thousands.")
    if any(has_converged(each) is False for each in learnt):
        steps.append("Raise training.epochs, which repeats only the training.")
    if not has_speed:
        steps.append("Run draftmill bench where SGLang or vLLM is installed, to see whether the drafter is faster.")
    return steps or ["Serve it, or take it out of the store with draftmill publish."]
