"""The one recommendation, what it rests on, the bootstrap, and the advice on training."""

import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from draftmill.engines import Completion
from draftmill.engines.registry import SGLANG
from draftmill.engines.serving import Speculation
from draftmill.engines.timing import Timing
from draftmill.evaluation.counts import difference, tau_interval
from draftmill.evaluation.divergence import changes_output, compare_with_plain
from draftmill.evaluation.learning import has_converged, learning_advice
from draftmill.evaluation.recommendation import Advisor
from draftmill.evaluation.speeds import Flags, Gain, ServedShape, Speeds, speeds_of
from draftmill.recipe import EvaluationSettings
from draftmill.stages.bench import worth_serving

SETTINGS, COSTS = EvaluationSettings(), EvaluationSettings(draft_cost=0.03, verify_cost=0.01)
TAUS = {(1, 1, 2): 1.6, (2, 1, 3): 2.0, (3, 1, 4): 2.2, (5, 1, 6): 2.4, (3, 2, 8): 2.5, (4, 4, 16): 2.95, (5, 4, 16): 3}
SHAPES = [dict(zip(("steps", "topk", "draft_tokens"), s, strict=True), sampled=False, tau=t) for s, t in TAUS.items()]
EAGLE3 = {"tau": 2.2, "draft_length": 3, "engine": "sglang", "sweep": {"temperature": 0, "shapes": SHAPES}}
NGRAM = {"tau": 1.5, "draft_length": 3, "by_budget": [{"tau": 1.8, "settings": {"draft_tokens": 8}}]}
BOTH = {"eagle3": EAGLE3, "ngram": NGRAM}
CHAIN, TREE = Speculation("EAGLE3", "", 3), Speculation("EAGLE3", "", 4, topk=4, draft_tokens=16)
LOADS, FLAGS = (1, 8, 32), Flags(tp=1, args=())


def served(drafter, speculation, *speed_ups, fault=None):
    timings = [
        Gain(concurrency=load, samples=32, tau=2, tokens_per_second=100 * gain, speed_up=gain)
        for load, gain in zip(LOADS, speed_ups, strict=False)
    ]
    return ServedShape(
        drafter=drafter, source=drafter, speculation=speculation, flags=FLAGS, timings=timings, fault=fault
    )


def speeds(*shapes, revision="r"):
    plain = [Timing(concurrency=load, samples=32, tau=None, tokens_per_second=100) for load in LOADS]
    return Speeds(revision=revision, temperature=0, gpus=[], plain=plain, plain_flags=FLAGS, served=list(shapes))


def test_with_no_measurement_and_no_costs_there_is_no_speed_and_no_winner():
    advisor = Advisor(BOTH, SETTINGS)
    choice = advisor.choose()
    assert (choice.drafter, advisor.fastest_on(), advisor.shape_advice()) == (None, None, None)
    assert {option.speed_up for option in (*choice.options.values(), *advisor.ranked_options())} == {None}
    assert (choice.options["eagle3"].draft_tokens, choice.options["ngram"].draft_tokens) == (4, 4)
    assert "draftmill bench" in choice.text
    assert not re.search(r"\d", choice.text)


def test_the_recipes_own_costs_give_an_estimate_that_says_so():
    choice = Advisor(BOTH, COSTS).choose()
    assert (choice.drafter, choice.options["eagle3"].steps) == ("eagle3", 4)
    assert choice.options["eagle3"].speed_up == pytest.approx(2.95 / (1 + 4 * 0.03 + 15 * 0.01))
    assert "At its best, with 7 drafted tokens, n-gram gives τ 1.80 and an estimated" in choice.text
    assert "By the recipe's costs" in choice.text


@pytest.mark.parametrize(("load", "draft_tokens", "speed_up"), [(1, 16, 2.2), (8, 4, 1.6), (10, 4, 1.6)])
def test_a_measurement_overrules_the_costs_and_only_a_served_shape_is_recommended(load, draft_tokens, speed_up):
    measured = speeds(served("eagle3", CHAIN, 1.8, 1.6, 0.9), served("eagle3", TREE, 2.2, 1.3, 0.6))
    advisor = Advisor(BOTH, COSTS.model_copy(update={"served_concurrency": load}), measured)
    choice = advisor.choose()
    assert (choice.drafter, list(choice.options)) == ("eagle3", ["eagle3"])
    assert (choice.options["eagle3"].draft_tokens, choice.options["eagle3"].speed_up) == (draft_tokens, speed_up)
    assert [option.basis for option in advisor.ranked_options() if option.speed_up] == ["measured"] * 2
    assert "At 1 request, EAGLE-3 with 15 drafted tokens in a tree of depth 4 is fastest, at 2.20 times" in choice.text
    assert "From 32 requests on, drafting no longer pays" in choice.text


def test_no_drafter_is_recommended_if_each_slows_the_target_or_changes_its_output():
    measured = speeds(served("eagle3", CHAIN, 0.9, 0.8, 0.7), served("eagle3", TREE, fault="it changes the output"))
    choice = Advisor(BOTH, SETTINGS, measured).choose()
    assert (choice.drafter, measured.stops_paying_at) == (None, 1)
    assert choice.text.startswith("Serve the target without a drafter")


def test_only_what_the_chosen_engine_serves_is_recommended():
    choice = Advisor({"eagle3": EAGLE3 | {"engine": "vllm"}, "ngram": NGRAM | {"tau": 4.0}}, COSTS).choose()
    assert (choice.drafter, list(choice.options), choice.options["eagle3"].topk) == ("eagle3", ["eagle3"], 1)


@pytest.mark.parametrize(("draft_cost", "fastest"), [(0.03, "eagle3"), (0.3, "ngram")])
def test_each_dataset_is_judged_by_the_recipes_costs(draft_cost, fastest):
    evaluation = {
        name: r | {"by_dataset": {"code": {"tau": r["tau"]}, "empty": {"tau": None}}} for name, r in BOTH.items()
    }
    advisor = Advisor(evaluation, EvaluationSettings(draft_cost=draft_cost))
    assert (advisor.fastest_on("code"), advisor.fastest_on("empty")) == (fastest, None)


def test_a_run_shows_the_newest_measurement_that_has_the_most_of_its_drafters_for_its_weights():
    one, other = served("export/a", CHAIN, 2, 2, 2), served("export/b", CHAIN, 3, 3, 3)
    newest_first = [
        speeds(one, other, revision="other"),
        speeds(served("export/a", CHAIN, 4, 4, 4)),
        speeds(one, other),
    ]
    both = speeds_of(newest_first, "r", {"export/a": "first", "export/b": "second"})
    assert [(shape.drafter, shape.at(1).speed_up) for shape in both.served] == [("first", 2), ("second", 3)]
    assert speeds_of(newest_first, "r", {"export/a": "first"}).served[0].at(1).speed_up == 4
    assert speeds_of(newest_first, "r", {"export/c": "third"}) is None


def test_after_the_chain_come_the_shallowest_good_tree_and_the_adaptive_draft():
    chain, tree, adaptive, *_ = worth_serving(SGLANG, CHAIN, SHAPES)
    assert (chain, tree, adaptive.adaptive) == (CHAIN, TREE, True)
    assert [each.draft_length for each in worth_serving(SGLANG, Speculation("DFLASH", "", 7), ())] == [7, 3]


@pytest.mark.parametrize(("token", "gap", "is_changed"), [(2, 0.1, False), (3, 4, True), (9, 4, True)])
def test_a_served_output_may_part_from_plain_decoding_only_at_a_near_tie(token, gap, is_changed):
    plain = Completion("", [5, 1], "length", [], rivals=[{5: 0}, {1: -0.7, 2: -0.8, 3: -4.7}])
    other = Completion("", [5, token], "length", [])
    check = compare_with_plain(dict.fromkeys("abc", other), dict.fromkeys("abc", plain))
    assert [(each["position"], each["gap"]) for each in check["divergences"]] == [(1, pytest.approx(gap))] * 3
    assert changes_output(check) is is_changed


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
    ("taus", "steps", "words", "converged"),
    [
        ([1.0, 1.01, 1.0], 900, "learnt next to nothing", None),
        ([1.5, 1.7, 1.6], 900, "peaked at epoch 2 of 3", True),
        ([1.5, 1.7, 1.8], 27, "more epochs would probably help", False),
        ([1.5, 1.7, 1.701], 900, "more epochs would help little", True),
        ([1.5, 1.7, 1.701], 27, "27 steps are too few", None),
        ([1.5], 900, "One epoch gives no validation curve", None),
    ],
)
def test_the_validation_curve_says_whether_more_epochs_would_help(taus, steps, words, converged):
    curve = {"by_epoch": [{"epoch": n, "tau": tau} for n, tau in enumerate(taus, 1)], "best_epoch": np.argmax(taus) + 1}
    trained = SimpleNamespace(manifest=SimpleNamespace(stats={"steps": steps, "validation": curve}))
    assert words in learning_advice(trained)
    assert has_converged(trained) is converged
