"""`budget.gpu_hours`. The model is real, and the clock is not: it moves by the tokens that the run really handles."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from draftmill import api
from draftmill.engines.embedded import TransformersEngine
from draftmill.errors import DraftmillError, EngineError, RecipeError, TrainingError
from draftmill.flows.build import build_drafter, evaluate_drafter, follow_traffic
from draftmill.runtime import progress
from draftmill.training.trainer import Trainer
from tests.support.project import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_url")]

PROMPTS = 700
KEYS = (
    "drafters=eagle3",
    "generation={max_new_tokens: 6, shard_rows: 256}",
    "extraction={shard_mb: 8}",
    "training={draft_vocab_size: 128, batch_tokens: 400, held_out: 0.1, patience: 99}",
    "evaluation={live_samples: 0, sweep_samples: 0}",
    "validation={max_quarantined: 1}",
)


@pytest.fixture
def clock(monkeypatch):
    """A generated token takes a second, a read one a tenth, and a row in training a fiftieth."""
    clock = SimpleNamespace(now=0.0, answered=[])
    for module in ("draftmill.flows.budgeting", "draftmill.tasks.pacing", "draftmill.training.loop"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    real_track, generate, extract, step = (
        progress.Meter,
        TransformersEngine.generate,
        TransformersEngine.extract,
        Trainer.step,
    )
    monkeypatch.setattr(progress, "Meter", lambda *arguments: real_track(*arguments, started=clock.now))

    def generating(engine, groups, *arguments, **options):
        is_timing = any(request.seed == 0 for group in groups for request in group)
        for answer in generate(engine, groups, *arguments, **options):
            clock.now += len(answer.output_ids)
            clock.answered += [answer.sample_id] * (not is_timing)
            yield answer

    def extracting(*arguments):
        for states in extract(*arguments):
            clock.now += len(states.token_ids) / 10
            yield states

    def stepping(trainer, batches, rows):
        clock.now += rows / 50
        step(trainer, batches, rows)

    monkeypatch.setattr(TransformersEngine, "generate", generating)
    monkeypatch.setattr(TransformersEngine, "extract", extracting)
    monkeypatch.setattr(Trainer, "step", stepping)
    return clock


@pytest.fixture
def within(project):
    rows = [{"prompt": f"Add {n}", "response": f"{n % 10} 1 2"} for n in range(PROMPTS)]
    write_jsonl(project.folder / "sums.jsonl", rows)
    only = f"datasets=[{{name: sums, source: {project.folder / 'sums.jsonl'}, answers: generate}}]"
    return lambda seconds, *keys: project.recipe(only, *KEYS, f"budget.gpu_hours={seconds / 3600}", *keys)


def choices(project):
    (file,) = project.store.glob("recipes/*/budgets/*.json")
    return json.loads(file.read_text())["choices"]


def test_a_run_ends_near_its_budget_and_a_larger_one_builds_on_it(project, within, clock):
    first = build_drafter(within(1800))
    assert 0.85 * 1800 < clock.now < 1800
    (choice,) = choices(project)
    limit, epochs = choice["datasets"]["sums"]["limit"], choice["training"]["eagle3"]["epochs"]
    assert first.budget.startswith(
        f"0.5 GPU-hours chose {limit} of the 700 prompts, of which the target answers 25% where the source has "
        f"answers, and {epochs} epochs of eagle3."
    )
    assert first.acceptance["eagle3"] >= 1

    spent = clock.now
    assert evaluate_drafter(within(1800)).drafter == build_drafter(within(1800)).drafter == first.drafter
    assert build_drafter(within(600)).drafter == first.drafter
    assert all(stage.cached for stage in api.plan(within(1800)).stages)
    assert clock.now == spent

    assert build_drafter(within(4500)).drafter != first.drafter
    assert 0.85 * 4500 < clock.now < 4500
    assert 0.25 < choices(project)[-1]["datasets"]["sums"]["regenerate"] < 1
    assert len(clock.answered) == len(set(clock.answered))


def test_a_killed_run_resumes_to_the_same_choice_with_its_hours_counted(project, within, clock, monkeypatch):
    stepping = Trainer.step

    def dying(trainer, *arguments):
        if trainer.steps_done == 35:  # The timing of the steps has ended by then, and the choice is stored.
            raise TrainingError("killed")
        stepping(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", dying)
        with pytest.raises(DraftmillError, match="killed"):
            build_drafter(within(1800))
    before, answered = choices(project), len(clock.answered)
    result = build_drafter(within(1800))
    assert (choices(project), len(clock.answered)) == (before, answered)
    assert result.budget.endswith(f"{clock.now / 3600:.3g} are spent.")


def test_a_commands_start_counts_and_a_budget_that_it_used_up_still_trains_on_every_sample(
    project, within, clock, monkeypatch, caplog
):
    @contextmanager
    def slow_to_start():
        clock.now += 9000
        yield

    clock.now = 1.0
    monkeypatch.setattr("draftmill.api.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("draftmill.flows.server.prefect_api", slow_to_start)
    result = api.run(within(9000, "training.batch_tokens=100"))
    (choice,) = choices(project)
    assert (choice["prompts"], "share" in choice["training"]["eagle3"]) == (64, False)
    assert result.budget.endswith(f"{(clock.now - 1) / 3600:.3g} are spent.")
    assert clock.now < 1.1 * 9000
    assert "may be passed" in caplog.text


def test_a_budget_that_covers_everything_changes_nothing(project, clock):
    budgeted = build_drafter(project.recipe("budget.gpu_hours=100", "drafters=eagle3"))
    assert "chose all 40 prompts" in budgeted.budget
    assert all(stage.cached for stage in build_drafter(project.recipe("drafters=eagle3")).stages)


def test_plan_says_what_a_budget_would_buy(within):
    small, large = (api.plan(within(seconds)) for seconds in (0.2, 36_000))
    assert "of the 700 prompts" in small.budget
    assert "all 700 prompts." in large.budget
    assert small.stages[0].samples < large.stages[0].samples == PROMPTS


def test_what_cannot_keep_to_a_budget_is_refused(within):
    with pytest.raises(RecipeError, match="no run has chosen the data"):
        evaluate_drafter(within(1800))
    with pytest.raises(RecipeError, match="`follow` takes in all that is new"):
        follow_traffic(within(1800))
    with pytest.raises(RecipeError, match="how many prompts a remote source has"):
        api.plan(within(1800, "datasets.sums.source=hf://some/set"))


def test_a_smaller_budget_after_an_interrupt_does_not_take_up_the_larger_ones_round(
    project, within, clock, monkeypatch
):
    generating = TransformersEngine.generate

    def dying(*arguments, **options):
        for answer in generating(*arguments, **options):
            if clock.now > 1900:
                raise EngineError("killed")
            yield answer

    with monkeypatch.context() as patch:
        patch.setattr(TransformersEngine, "generate", dying)
        with pytest.raises(DraftmillError, match="killed"):
            build_drafter(within(36_000))
    assert choices(project)[0]["position"] == 2
    build_drafter(within(2800))
    assert clock.now < 2800


def test_a_source_that_has_grown_is_kept_to_the_budget_too(project, within, clock):
    source = project.folder / "sums.jsonl"
    rows = source.read_text().splitlines(keepends=True)
    source.write_text("".join(rows[:40]))
    assert "all 40 prompts" in build_drafter(within(1000), "validate").budget
    source.write_text("".join(rows))
    before = clock.now
    assert "of the 700 prompts" in build_drafter(within(1000), "validate").budget
    assert clock.now - before < 1000


def test_a_budget_takes_the_answers_that_a_run_without_one_has_left(project, clock):
    build_drafter(project.recipe(), "generate")
    answered = len(clock.answered)
    result = build_drafter(project.recipe("budget.gpu_hours=1"), "generate")
    assert all(stage.cached for stage in result.stages)
    assert (len(clock.answered), len(list(project.store.glob("generate/*/*")))) == (answered, 2)
