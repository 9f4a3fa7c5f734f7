"""Each kind of drafter on vLLM, with data from another engine; and what CI has no time for."""

import json
import shlex

import psutil
import pytest
import safetensors.torch
import torch

from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.vllm.engine import VllmEngine
from draftmill.errors import EngineError
from draftmill.evaluation.servers import Servers
from draftmill.flows.build import build_drafter
from draftmill.recipe import EngineSettings
from tests.sglang.support import PYTHON as SGLANG_PYTHON
from tests.support.models import TINY_DEEPSEEK, save_tiny_model, target_of
from tests.support.project import Project
from tests.support.servers import assert_equal_states
from tests.vllm.support import LAYERS, PYTHON, assert_serves

pytestmark = pytest.mark.thorough

GATED_ON_VLLM = f"export={{engine: vllm, launch: {{python: {PYTHON}}}}}"
KEYS = (
    *("extraction={shard_mb: 1}", "generation.shard_rows=64", "training.epochs=6", "training.batch_tokens=400"),
    "evaluation={max_served_gap: 0.02, live_samples: 0, sweep_samples: 0, served_samples: 12, served_shapes: 0}",
    "evaluation.served_concurrency=1",
)


@pytest.fixture(scope="module")
def on_qwen(tmp_path_factory, qwen):
    project = Project(tmp_path_factory.mktemp("drafters"), qwen)
    project.write_prompts("sums", 160)
    return project


@pytest.fixture(scope="module", autouse=True)
def plain_server_timed_once():
    serve, timed = Servers.serve, {}

    def remembering(self, drafter, label):
        key = json.dumps(self.identity)
        if drafter is None and key not in timed:
            timed[key] = serve(self, None, label)
        return serve(self, drafter, label) if drafter else timed[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Servers, "serve", remembering)
        yield


@pytest.mark.parametrize("kind", ["eagle3", "dspark", "dflash2"])
def test_it_is_served_at_the_replays_tau(on_qwen, kind):
    assert_serves(on_qwen.stages(*KEYS, GATED_ON_VLLM, f"drafters={kind}").evaluate()["served"])


@pytest.mark.parametrize(
    "keys",
    [["drafters=dspark"], ["drafters=eagle3", "training.attention=mla", "training.epochs=24"]],
    ids=["dspark", "mla"],
)
def test_it_is_served_on_kimis_class(project, keys):
    project.write_prompts("sums", 160)
    model = save_tiny_model(project.folder / "model", TINY_DEEPSEEK)
    stages = project.stages(*KEYS, GATED_ON_VLLM, f"target.model={model}", *keys)
    assert_serves(stages.evaluate()["served"])


def test_sampled_answers_are_served_at_the_replays_tau(on_qwen):
    stages = on_qwen.stages(*KEYS, GATED_ON_VLLM, "drafters=dspark", "evaluation.temperature=0.3")
    sampled = stages.evaluate()["served"]["sampled"]
    print(sampled)
    assert (sampled["was_greedy"], sampled["tau"] > 1.1) == (False, True)
    assert sampled["tau"] == pytest.approx(sampled["offline_tau"], rel=0.02)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dspark", {"sample_from_anchor": False}),
        ("dspark", {"markov_rank": 0, "enable_confidence_head": False}),
        ("dflash", {"attention_bias": True}),
    ],
    ids=["older DSpark", "no Markov head", "biases"],
)
def test_a_published_layout_trains_on_and_is_served(on_qwen, tmp_path, kind, changes):
    exported = on_qwen.stages(*KEYS, GATED_ON_VLLM, f"drafters={kind}").export()
    exported.copy_to(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    config["dflash_config"] = {key: config["dflash_config"][key] for key in ("target_layer_ids", "mask_token_id")}
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    if "markov_rank" in changes:
        kind, tensors = "dflash", {name: each for name, each in tensors.items() if "_head." not in name}
    if "attention_bias" in changes:
        matrices = {name: each for name, each in tensors.items() if "self_attn" in name and each.dim() == 2}
        tensors |= {name.replace("weight", "bias"): 0.3 * torch.randn(len(each)) for name, each in matrices.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    stages = on_qwen.stages(*KEYS, GATED_ON_VLLM, f"drafters={kind}", f"training.init={tmp_path}")
    assert_serves(stages.evaluate()["served"])


@pytest.mark.usefixtures("prefect_url")
def test_data_from_sglang_is_gated_on_vllm(on_qwen):
    engine = f"engine={{kind: sglang, concurrency: 16, launch: {{python: {SGLANG_PYTHON}}}}}"
    result = build_drafter(on_qwen.recipe(*KEYS, engine, GATED_ON_VLLM, "drafters=eagle3"))
    assert_serves(result.evaluation["eagle3"]["served"])
    assert (result.speeds.engine, shlex.split(result.serve_command)[:2]) == ("vllm", ["vllm", "serve"])


def test_a_rehearsal_takes_its_data_from_vllm_and_is_gated_on_sglang(on_qwen, command):
    engine = f"engine={{kind: vllm, launch: {{python: {PYTHON}}}}}"
    export = f"export={{engine: sglang, launch: {{python: {SGLANG_PYTHON}}}}}"
    keys = [word for key in (engine, export, "generation.max_new_tokens=8") for word in ("--set", key)]
    code, output, errors = command("doctor", on_qwen.recipe_file, "--rehearse", *keys)
    assert code == 0, output + errors
    assert "vLLM: version 0.36.0" in output
    assert "rehearse start-up: vLLM was ready" in output
    assert "rehearse evaluate: SGLang serves the export, and 4 of 4 outputs equal plain decoding" in output


def test_a_server_that_fails_names_the_cause_that_its_log_buries(tmp_path, monkeypatch):
    monkeypatch.setattr("draftmill.engines.vllm.command.vllm_layer_ids", lambda _, layers, algorithm: layers)
    target = target_of(save_tiny_model(tmp_path, TINY_DEEPSEEK))
    engine = VllmEngine(target, EngineSettings(kind="vllm", launch={"python": PYTHON}), [0, 2, 4])
    with pytest.raises(EngineError, match="vLLM failed its first request: TypeError: unsupported operand"):
        engine.connect()


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_a_launched_server_gives_transformers_states_before_and_after_a_crash(tmp_path, family):
    target = target_of(save_tiny_model(tmp_path, None if family == "llama" else TINY_DEEPSEEK))
    others = set(psutil.Process().children(recursive=True))
    engine = VllmEngine(target, EngineSettings(kind="vllm", launch={"python": PYTHON}, concurrency=8), LAYERS)
    try:
        assert_equal_states(engine, target, LAYERS)
        ours = [each for each in psutil.Process().children(recursive=True) if each not in others]
        next(each for each in ours if "EngineCore" in each.name() + "".join(each.cmdline())).kill()
        (answer,) = engine.generate(
            [[GenerationRequest("after", torch.arange(5, 20).numpy(), 3)]], Sampling(), layers=LAYERS
        )
        assert len(answer.states.final) == 3
    finally:
        engine.release()
