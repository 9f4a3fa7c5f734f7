"""DSpark, DFlash and DFlash2 through the serving gate."""

import pytest

from draftmill.engines.sglang.backend import SGLangBackend
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.errors import ServingGateError
from draftmill.recipe import EngineSettings
from tests.sglang.support import PYTHON
from tests.support.models import TINY_DEEPSEEK, save_tiny_model
from tests.support.project import Project

pytestmark = pytest.mark.sglang

KEYS = (
    *("extraction={shard_mb: 1}", "generation.shard_rows=64", "training.epochs=5", "training.batch_tokens=400"),
    "evaluation={max_served_gap: 0.02, sweep_samples: 0, served_samples: 24}",
)
SERVED_LAYERS = "extraction.layers=[2, 4, 5]"


@pytest.fixture(scope="module")
def llama(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("blocks"), tiny_model)
    project.write_prompts("sums", 160)
    return project


@pytest.fixture
def shared_plain_server(server, monkeypatch):
    """The gate launches the server with the drafter, and takes the one without from the other tests."""
    shared, real = EngineSettings(kind="sglang", urls=[server.url]), SGLangBackend.engine

    def serve(self, target, settings, speculation):
        return real(self, target, settings, speculation=speculation) if speculation else SGLangEngine(target, shared)

    monkeypatch.setattr(SGLangBackend, "engine", serve)


def through_the_gate(project, *keys):
    stages = project.stages(*KEYS, *keys)
    return stages.evaluate(
        SGLangEngine(stages.target, EngineSettings(kind="sglang", launch={"python": PYTHON}), stages.drafter.layers)
    )


def assert_serves(results, draft_length):
    served = results["served"]
    print(served)
    assert results["draft_length"] == draft_length
    assert served["identical_outputs"] == served["samples"] == 24
    assert served["tau"] > 1.5
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.02)


@pytest.mark.usefixtures("shared_plain_server")
@pytest.mark.parametrize(
    ("kind", "length"), [("dspark", 4), ("dflash2", None), pytest.param("dflash", None, marks=pytest.mark.thorough)]
)
def test_it_is_served_at_the_replays_tau(llama, kind, length):
    """A length other than the trained one takes a flag of its own."""
    keys = [f"evaluation.draft_length={length}"] if length else []
    assert_serves(through_the_gate(llama, f"drafters={kind}", SERVED_LAYERS, *keys), length or 7)


def test_dspark_is_served_on_kimis_class_with_its_defaults(project):
    project.write_prompts("sums", 160)
    model = save_tiny_model(project.folder / "model", TINY_DEEPSEEK)
    assert_serves(through_the_gate(project, "drafters=dspark", f"target.model={model}"), 7)


@pytest.mark.usefixtures("shared_plain_server")
def test_a_wrong_layer_fails_the_gate(llama, monkeypatch):
    real = SGLangBackend.layer_ids
    monkeypatch.setattr(SGLangBackend, "layer_ids", lambda *arguments: [each - 1 for each in real(*arguments)])
    with pytest.raises(ServingGateError, match=r"(?s)a gap of .*the layers") as caught:
        through_the_gate(llama, "drafters=dspark", SERVED_LAYERS)
    print(str(caught.value).splitlines()[0])
