import subprocess
import sys

import pytest

import draftmill


def test_it_offers_its_names_and_loads_nothing_heavy_until_one_is_used():
    script = (
        "import sys; from draftmill import load_recipe, plan, run, evaluate, Store, DraftmillError; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "prefect", "polars", "transformers"} & set(loaded)
    assert set(draftmill.__all__) <= set(dir(draftmill))
    assert draftmill.RunResult.__name__ == "RunResult"


def test_a_stage_that_does_not_exist_is_refused(project):
    with pytest.raises(draftmill.DraftmillError, match="until: 'training' is no stage"):
        draftmill.run(project.recipe(), "training")
