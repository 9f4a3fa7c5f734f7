"""The one recommendation, the costs behind it, the bootstrap, and the advice on training."""

from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from draftmill.evaluation.counts import difference, tau_interval
from draftmill.evaluation.learning import has_converged, learning_advice
from draftmill.evaluation.recommendation import choose, fastest_on, ranked_options
from draftmill.evaluation.step_costs import StepCosts, fit_costs
from draftmill.recipe import EvaluationSettings

SETTINGS = EvaluationSettings()
TAUS = {(1, 1, 2): 1.6, (2, 1, 3): 2.0, (3, 1, 4): 2.2, (5, 1, 6): 2.4, (3, 2, 8): 2.5, (5, 4, 16): 3.0}
KEYS = ("steps", "topk", "draft_tokens")
NGRAM = {"tau": 1.5, "draft_length": 3, "by_budget": [{"tau": 1.8, "settings": {"draft_tokens": 8}}]}


def results_on(server=None, also_served=(), engine="sglang"):
    """`server` are the costs of a made-up server."""

    def served(shape):
        steps, topk, tokens = shape
        return {"tau": TAUS[shape], "tokens_per_second": 100 * TAUS[shape] / server.step_time(steps, tokens, topk)}

    shapes = [dict(zip(KEYS, shape, strict=True)) | {"sampled": False, "tau": tau} for shape, tau in TAUS.items()]
    results = {"tau": 2.2, "draft_length": 3, "engine": engine, "sweep": {"temperature": 0, "shapes": shapes}}
    if server:
        more = [dict(zip(KEYS, shape, strict=True)) | served(shape) for shape in also_served]
        results["served"] = served((3, 1, 4)) | {"tokens_per_second_without_drafter": 100, "concurrency": 16}
        results["served"]["shapes"] = more
    return results


@pytest.mark.parametrize(
    ("server", "also_served"),
    [
        (StepCosts(0.21, 0.07), []),
        (StepCosts(0.06, 0.02, 0.4), [(1, 1, 2)]),
        (StepCosts(0.06, 0.02, 1.1, 0.4), [(1, 1, 2), (3, 2, 8)]),
        (StepCosts(0.2, 0.005, 0.1, 0.3), [(1, 1, 2), (3, 2, 8), (5, 4, 16)]),
    ],
)
def test_as_many_costs_are_fitted_as_the_served_shapes_show(server, also_served):
    results = results_on(server, also_served)
    fitted = fit_costs(results, SETTINGS, lambda steps: steps)
    assert astuple(fitted)[:4] == pytest.approx(astuple(server)[:4])
    options = ranked_options({"eagle3": results}, SETTINGS)
    assert [o.speed_up for o in options] == pytest.approx(
        [o.tau / server.step_time(o.steps, o.draft_tokens, o.topk) for o in options]
    )
    assert sorted(o.basis for o in options) == ["fitted"] * (5 - len(also_served)) + ["measured"] * (
        1 + len(also_served)
    )


def test_a_server_that_seems_to_draft_for_less_than_nothing_gives_no_negative_cost():
    assert fit_costs(results_on(StepCosts(-0.02, 0)), SETTINGS, lambda steps: steps) == StepCosts(0, 0, fitted_at=16)


def test_if_noise_makes_a_longer_chain_seem_cheaper_a_trees_cost_is_not_laid_on_chains():
    results = results_on(StepCosts(-0.01, 0, 1.4, 0.5), [(1, 1, 2), (3, 2, 8)])
    assert astuple(fit_costs(results, SETTINGS, lambda steps: steps))[:4] == pytest.approx((0, 0, 1.38, 0.49))


def test_what_the_server_measured_changes_the_recommendation():
    assumed = choose({"eagle3": results_on(), "ngram": NGRAM}, SETTINGS)
    assert (assumed.drafter, assumed.options["eagle3"].draft_tokens) == ("eagle3", 16)
    assert "an estimated" in assumed.text
    assert "At its best, with 7 drafted tokens, n-gram gives τ 1.80" in assumed.text
    assert "flatter a small one" in assumed.text
    assert "evaluation.draft_cost" in assumed.text

    slow = choose({"eagle3": results_on(StepCosts(0.21, 0.07)), "ngram": NGRAM}, SETTINGS)
    assert (slow.drafter, slow.options["eagle3"].draft_tokens) == ("eagle3", 3)
    assert "fitted to SGLang, 16 requests at a time" in slow.text


def test_no_drafter_is_recommended_if_each_slows_the_target():
    choice = choose({"eagle3": results_on(StepCosts(0.9, 0.3)), "ngram": NGRAM}, SETTINGS)
    assert choice.drafter is None
    assert choice.text.startswith("Serve the target without a drafter")


def test_only_what_the_chosen_engine_serves_is_recommended():
    choice = choose({"eagle3": results_on(engine="vllm"), "ngram": NGRAM | {"tau": 4.0}}, SETTINGS)
    assert (choice.drafter, list(choice.options), choice.options["eagle3"].topk) == ("eagle3", ["eagle3"], 1)


def counts(generator, conversations, lead=0.0, turns=1):
    """Conversations differ much in their τ, whose mean is 2 plus the lead."""
    taus = np.repeat(np.linspace(1, 3, conversations)[generator.permutation(conversations)], turns)
    tokens = (50 * (taus + lead + generator.normal(0, 0.05, len(taus)))).round()
    keys = np.repeat(np.arange(conversations), turns)
    return pl.DataFrame({"sample_id": range(len(taus)), "split_key": keys, "tokens": tokens, "steps": 50})


def test_pairing_finds_a_lead_that_is_far_smaller_than_either_interval():
    baseline, better = (counts(np.random.default_rng(0), 60, lead) for lead in (0, 0.04))
    assert np.ptp(tau_interval(baseline)) > 0.2
    assert (difference(better, baseline).verdict, difference(baseline, better).verdict) == ("better", "worse")


def test_equal_drafters_are_seldom_told_apart():
    generator, table = np.random.default_rng(0), counts(np.random.default_rng(1), 40)

    def noisy():
        return table.with_columns(pl.col("tokens") + generator.integers(-5, 6, len(table)))

    assert sum(difference(noisy(), noisy()).verdict != "within noise" for _ in range(40)) <= 5


def test_more_turns_of_the_same_conversations_do_not_narrow_the_interval_and_a_few_give_none():
    one, many = (np.ptp(tau_interval(counts(np.random.default_rng(0), 30, turns=turns))) for turns in (1, 20))
    assert many == pytest.approx(one, rel=0.15)
    assert tau_interval(counts(np.random.default_rng(0), 4, turns=20)) is None


@pytest.mark.parametrize(
    ("taus", "words", "converged"),
    [
        ([1.5, 1.7, 1.6], "peaked at epoch 2 of 3", True),
        ([1.5, 1.7, 1.8], "more epochs would probably help", False),
        ([1.5, 1.7, 1.701], "more epochs would help little", True),
        ([1.5], "One epoch gives no validation curve", None),
    ],
)
def test_the_validation_curve_says_whether_more_epochs_would_help(taus, words, converged):
    curve = {"by_epoch": [{"epoch": n, "tau": tau} for n, tau in enumerate(taus, 1)], "best_epoch": np.argmax(taus) + 1}
    trained = SimpleNamespace(manifest=SimpleNamespace(stats={"steps": 9, "validation": curve}))
    assert words in learning_advice(trained)
    assert has_converged(trained) is converged


@pytest.mark.parametrize(("server", "fastest"), [(None, "eagle3"), (StepCosts(0.3, 0.1), "ngram")])
def test_each_dataset_is_judged_by_the_costs_that_were_served(server, fastest):
    def with_datasets(results):
        return results | {"by_dataset": {"code": {"tau": results["tau"]}, "empty": {"tau": None}}}

    evaluation = {"eagle3": with_datasets(results_on(server)), "ngram": with_datasets(NGRAM)}
    assert (fastest_on(evaluation, SETTINGS, "code"), fastest_on(evaluation, SETTINGS, "empty")) == (fastest, None)
