"""The loads at which a run times its servers. The tests on real servers leave most of them out, for their time."""

import pytest

from draftmill.evaluation import servers
from draftmill.evaluation.servers import USUAL_LOADS  # Imported before `only_the_served_load` empties it.
from draftmill.recipe import EvaluationSettings


@pytest.mark.parametrize(("held_out", "loads"), [(4, [1, 8]), (32, [1, 8, 32]), (128, [1, 8, 32, 128])])
def test_a_run_times_the_served_load_and_each_usual_one_that_its_prompts_can_fill(monkeypatch, held_out, loads):
    monkeypatch.setattr(servers, "USUAL_LOADS", USUAL_LOADS)
    assert servers.usual_loads(EvaluationSettings(), held_out) == loads
