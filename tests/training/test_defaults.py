"""What a recipe leaves open follows from the amount of data and the target's width."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from draftmill.errors import RecipeError
from tests.support.models import target_of
from tests.support.training import planned, trained

KIMI = {"num_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 163_840}
KIMI |= {"num_heads": 64, "num_kv_heads": 64, "head_dim": 128}
KIMIS_TOKENS = 135_000_000
AMOUNTS = [round(10 ** (exponent / 4)) for exponent in range(4, 40)]


@pytest.fixture
def kimi(tiny_model):
    target = target_of(tiny_model)
    return replace(target, shape=replace(target.shape, **KIMI))


def step_tokens(settings):
    return settings.batch_tokens * settings.accumulation


def test_kimis_data_gives_the_published_eagle3_recipe(kimi):
    drafter = planned("eagle3", kimi).for_data(KIMIS_TOKENS)
    settings = drafter.settled
    assert (settings.batch_tokens, settings.accumulation, settings.epochs) == (8192, 8, 4)
    assert (settings.state_loss, settings.state_noise, settings.weight_decay, settings.train_head) == (0, 0, 0, True)
    assert settings.learning_rate == pytest.approx(1e-4, rel=0.2)
    assert (drafter.config.draft_vocab_size, drafter.config.num_heads) == (32_000, 64)


def test_kimis_data_gives_the_published_dspark_recipe(kimi):
    drafter = planned("dspark", kimi).for_data(KIMIS_TOKENS)
    config, settings = drafter.config, drafter.settled
    assert (config.layers, config.depth, config.num_kv_heads, config.rank) == ([2, 16, 30, 44, 58], 5, 8, 256)
    assert (settings.loss, settings.anchors, settings.weight_decay, step_tokens(settings)) == (
        "l1_blend",
        512,
        0,
        65_536,
    )


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_a_large_target_with_little_data_gets_many_steps_and_the_regularisers(kimi, family):
    settings = planned(family, kimi).for_data(500_000).settled
    assert settings.epochs * 500_000 / step_tokens(settings) > 1000
    assert min(settings.state_loss, settings.state_noise, settings.weight_decay) > 0
    assert (settings.train_head, settings.loss) == (False, "cross_entropy")


@pytest.mark.parametrize(("tokens", "batch_tokens"), [(100, 256), (1_000, 256), (4_500, 1024), (20_000, 2048)])
def test_a_first_trial_gets_smaller_steps_and_so_more_of_them(kimi, tokens, batch_tokens):
    assert step_tokens(planned("eagle3", kimi).for_data(tokens).settled) == batch_tokens


@pytest.mark.parametrize("family", ["eagle3", "dflash2"])
def test_no_rule_has_a_cliff_or_turns_back(kimi, family):
    for less, more in pairwise(planned(family, kimi).for_data(tokens).settled for tokens in AMOUNTS):
        assert step_tokens(less) <= step_tokens(more) <= 2 * step_tokens(less)
        assert 0 <= less.epochs - more.epochs <= 2
        assert all(getattr(more, key) <= getattr(less, key) for key in ("state_loss", "state_noise", "weight_decay"))


def test_the_recipes_own_values_hold_and_are_not_listed_as_chosen(kimi):
    drafter = planned("eagle3", kimi, epochs=3, state_loss=0, train_head=True).for_data(500_000)
    assert (drafter.settled.epochs, drafter.settled.state_loss, drafter.settled.train_head) == (3, 0, True)
    assert not {"epochs", "state_loss", "train_head"} & drafter.chosen.keys()


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_writing_down_what_was_chosen_changes_nothing(kimi, family):
    drafter = planned(family, kimi).for_data(3_000_000)
    written = planned(family, kimi, **drafter.chosen).for_data(3_000_000)
    assert (written.chosen, written.config, written.hyperparameters) == ({}, drafter.config, drafter.hyperparameters)


@pytest.mark.parametrize(("tokens", "busy"), [(500_000, 1), (3_000_000, 2), (KIMIS_TOKENS, 8)])
def test_up_to_eight_processes_change_no_result_and_none_is_started_to_wait(kimi, tokens, busy):
    one, eight = (planned("eagle3", kimi, processes=count).for_data(tokens) for count in (1, 8))
    assert one.hyperparameters == eight.hyperparameters
    assert eight.settled.ranks == busy


def test_more_hosts_share_a_step_of_the_same_size(kimi):
    settings = planned("eagle3", kimi, processes=8, hosts=["gpu-2"]).for_data(KIMIS_TOKENS).settled
    assert (settings.ranks, settings.accumulation, step_tokens(settings)) == (16, 16, 65_536)


def test_a_warm_start_takes_smaller_steps_and_nothing_that_pulls_it_from_its_start(finished):
    new = finished.stages()
    keys = f"training={{init: {new.export().uri}}}", "drafters=eagle3"
    cold, warm = (each.drafter.for_data(500_000) for each in (finished.stages("training={}"), finished.stages(*keys)))
    assert warm.settled.learning_rate < cold.settled.learning_rate / 2
    assert 1 < warm.settled.epochs < cold.settled.epochs
    assert (warm.settled.weight_decay, warm.settled.state_loss) == (0, 0)
    assert "draft_vocab_size" not in warm.chosen


def test_plan_shows_what_the_training_then_takes(validated, command):
    (shown,) = json.loads(command("plan", validated.recipe_file, "--json")[1])["training"]
    made = trained(validated.stages()).manifest
    assert {key: shown[key] for key in ("output_tokens", "settings")} == made.stats["chosen"]
    assert made.spec.settings["state_loss"] == shown["settings"]["state_loss"]
    assert (
        f"For {shown['output_tokens']:,} output tokens, eagle3 trains with: "
        in command("plan", validated.recipe_file)[1]
    )


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [("eagle3", {"loss": "l1_blend"}, "only block drafters"), ("dspark", {"kv_heads": 5}, "5 does not divide")],
)
def test_a_value_that_the_family_cant_take_is_refused(kimi, family, keys, cause):
    with pytest.raises(RecipeError, match=cause):
        _ = planned(family, kimi, **keys).hyperparameters


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_only_a_wide_drafter_with_much_data_takes_cheaper_products(kimi, family):
    def cheaper(target, tokens, **keys):
        settings = planned(family, target, **keys).for_data(tokens).hyperparameters
        return settings.fp8, settings.sampled_unroll

    narrow = replace(kimi, shape=replace(kimi.shape, hidden_size=2048))
    assert cheaper(kimi, KIMIS_TOKENS) == (True, family == "eagle3")
    assert cheaper(kimi, 2_500_000) == cheaper(narrow, KIMIS_TOKENS) == (False, False)
    assert cheaper(kimi, KIMIS_TOKENS, fp8=False, sampled_unroll=False) == (False, False)
