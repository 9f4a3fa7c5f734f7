"""What a run would do, and what that would cost. It writes nothing, and loads no weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from draftmill.errors import EngineError, RecipeError
from draftmill.planning.amounts import Estimate, estimate_amount
from draftmill.planning.budget import LEAST_REGENERATED, Ladder, describe_choice, estimated_pace, gpus_held, supplies_of
from draftmill.planning.cards import Card
from draftmill.planning.costs import ON_THE_ENGINE, Plan, Planner, WhatIf, WorstCase, answers_of
from draftmill.planning.hardware import (
    check_engine_gpus,
    idle_hardware,
)
from draftmill.planning.preflight import check_engine, check_states_and_drafters
from draftmill.planning.rates import StageRates
from draftmill.recipe import reaches
from draftmill.recipe.datasets import CATALOG
from draftmill.stages.budget_record import read_record, record_path
from draftmill.stages.lookup import Lookup
from draftmill.stages.source_texts import measured_share
from draftmill.stages.workspace import Workspace
from draftmill.target.files import fetch, lacks_weights
from draftmill.target.mtp import find_mtp_head
from draftmill.target.stand_in import CHARACTERS_PER_TOKEN


def make_plan(lookup: Lookup, card: Card | None = None) -> Plan:
    """With a `card`, it plans for a host that has those, and not for this one."""
    workspace = lookup.workspace
    if reaches(workspace.until, "extract"):
        check_states_and_drafters(workspace, workspace.until)
    budget = _take_likely_choice(workspace, card) if workspace.recipe.budget.gpu_hours else None
    expected = {d.name: estimate_amount(workspace, d, answers_of(lookup, d.name)) for d in workspace.recipe.datasets}
    planned = Planner(lookup, expected, card).plan()
    worst_case = None
    if any(estimate.about_outputs for estimate in expected.values()):
        worst = Planner(lookup, {name: each.at_longest(workspace) for name, each in expected.items()}, card).plan()
        worst_case = WorstCase(worst.hours, worst.gpu_hours, worst.new_bytes, worst.shortage)
    is_sketch = lacks_weights(workspace.target.model)
    is_for_this_host = not (card or is_sketch)
    needs_engine = any(total.stage in ON_THE_ENGINE for total in planned.totals)
    problems = list(_problems(workspace)) if needs_engine and is_for_this_host else []
    warnings = list(dict.fromkeys(idle_hardware(workspace))) if is_for_this_host else []
    if is_sketch:
        has_tokenizer = fetch(workspace.target.model, None, "tokenizer_config.json")
        lengths = "" if has_tokenizer else f", and no tokenizer, so {CHARACTERS_PER_TOKEN} characters count as a token"
        warnings.append(f"The target's folder has no weights, which a run needs{lengths}")
    head = find_mtp_head(workspace.target)
    if head and not head.has_weights:
        warnings.append(head.description)
    mtp_head = head.description if head and head.has_weights else None
    planned = replace(planned, what_ifs=[] if budget else list(_what_ifs(lookup, expected, card)), budget=budget)
    return replace(planned, worst_case=worst_case, problems=problems, warnings=warnings, mtp_head=mtp_head)


def _take_likely_choice(workspace: Workspace, card: Card | None) -> str:
    """Gives the workspace the recipe that its budget would come to at these rates, and says what that is."""
    recipe = workspace.recipe
    record = read_record(workspace.store, record_path(workspace.store, recipe, workspace.target))
    supplies = record.supplies or supplies_of(workspace, recipe)
    rates = StageRates(workspace, card)
    ladder = Ladder(workspace, recipe, supplies, rates)
    pace = estimated_pace(workspace, rates) if card or not record.pace else record.pace
    seconds_left = ladder.seconds - 3600 * record.spent_gpu_hours / gpus_held(workspace, recipe)
    choice = ladder.choice_at(ladder.furthest(pace, seconds_left, record.answered_up_to, record.read_up_to, math.inf))
    workspace.take(choice.applied_to(recipe))
    return f"At these rates, the budget buys {describe_choice(choice, supplies)}. The run measures its own"


def _what_ifs(lookup: Lookup, expected: Mapping[str, Estimate], card: Card | None) -> Iterator[WhatIf]:
    workspace = lookup.workspace
    datasets = workspace.recipe.datasets
    estimates = dict(expected)
    conditions: list[str] = []

    def what_if() -> WhatIf:
        planned = Planner(lookup, estimates, card, changed=[n for n in expected if estimates[n] != expected[n]]).plan()
        return WhatIf(", and ".join(conditions), planned.hours, planned.gpu_hours, planned.new_bytes, planned.totals)

    # A few of the rows that a limit counts are always set aside.
    if short := [each for each in datasets if each.limit and 0 < expected[each.name].amount.samples < each.limit / 2]:
        estimates |= {each.name: expected[each.name].with_samples(each.limit or 0) for each in short}
        conditions.append(
            f"the sources had all {sum(each.limit or 0 for each in short):,} prompts that their limits allow"
        )
        yield what_if()
    share = max(LEAST_REGENERATED, measured_share(workspace))
    with_answers = (each.name for each in datasets if each.name in CATALOG and not each.imports_answers)
    cheaper = {name: estimates[name].regenerating(share) for name in with_answers}
    if workspace.recipe.trained_drafters and any(cheaper[name] != estimates[name] for name in cheaper):
        estimates |= cheaper
        conditions.append(f"the catalog's datasets had regenerate: {LEAST_REGENERATED}")
        yield what_if()


def _problems(workspace: Workspace) -> Iterator[str]:
    try:
        check_engine(workspace.recipe.engine, workspace.until)
    except RecipeError as error:
        yield str(error)
    try:
        check_engine_gpus(workspace)
    except EngineError as error:
        yield str(error)
