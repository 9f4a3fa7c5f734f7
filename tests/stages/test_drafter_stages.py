"""Training, export and evaluation."""

import json
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, Qwen3Config

from draftmill.errors import DamagedShardError, DataError
from draftmill.runtime.progress import watching
from draftmill.store.tables import read_rows
from tests.support.models import TINY, TINY_DEEPSEEK, save_tiny_model
from tests.support.training import contents, trained

pytestmark = pytest.mark.slow

ON_GPU = torch.cuda.is_available()


class Killed(Exception):
    pass


@pytest.mark.skipif(ON_GPU, reason="FlashAttention's backward pass is not repeatable to the bit")
@pytest.mark.parametrize(("kill_at", "minutes"), [(3, 0), (7, 0), (7, 60)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(validated, kill_at, minutes):
    settings = ("training.accumulation=2", "training.epochs=3", f"training.checkpoint_minutes={minutes}")
    unbroken = contents(trained(validated.stages(*settings, f"store={validated.folder / 'other'}")))
    steps = len(unbroken["history"]["loss"])

    def kill(meter):
        if meter.label == "train" and meter.done == kill_at and not meter.closed:
            raise Killed

    with watching(kill), pytest.raises(Killed):
        trained(validated.stages(*settings))
    assert len(list(validated.store.glob("train/*/checkpoint-*"))) == 1
    meters = []
    with watching(meters.append):
        resumed = contents(trained(validated.stages(*settings)))

    steps_per_epoch = steps // 3
    assert 0 < meters[-1].resumed <= kill_at
    assert meters[-1].resumed == kill_at if minutes == 0 else meters[-1].resumed >= kill_at - steps_per_epoch
    assert resumed["history"] == unbroken["history"]
    assert all(torch.equal(resumed["model"][name], weight) for name, weight in unbroken["model"].items())
    assert not list(validated.store.glob("train/*/checkpoint-*"))


def test_damaged_fits_are_made_again(validated, caplog):
    def kill(meter):
        if meter.label == "train" and not meter.closed:
            raise Killed

    with watching(kill), pytest.raises(Killed):
        trained(validated.stages("training.epochs=1"))
    (file,) = validated.store.glob("train/*/fits-*")
    file.write_bytes(file.read_bytes()[::-1])
    assert trained(validated.stages("training.epochs=1")).manifest.stats["skipped_steps"] == 0
    assert f"Fitting again, since {file.name} is damaged" in caplog.text
    assert not list(validated.store.glob("train/*/fits-*"))


def test_the_trainer_refuses_a_shard_that_was_damaged_after_validation(validated):
    stages = validated.stages()
    states = stages.sample_set().datasets[0].states
    file = Path(states.shard_uri(states.shards()[0]))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(DamagedShardError, match=file.name):
        trained(stages)


def test_the_order_and_names_of_datasets_do_not_cost_a_training(validated):
    trained(validated.stages())
    swapped = "datasets=[{name: tales, source: %s}, {name: sums, source: %s}]"
    sources = (validated.folder / "stories.jsonl", validated.folder / "sums.jsonl")
    assert trained(validated.stages(swapped % sources)).cached


def test_a_prompt_in_two_datasets_counts_once_and_leaves_their_artifacts_alone(validated):
    validated.stages().validate("sums")
    stages = validated.stages(f"datasets.stories.source={validated.folder / 'sums.jsonl'}", "datasets.stories.limit=20")
    assert stages.validate("sums").cached
    sample_set = stages.sample_set()
    ids = [sample.sample_id for side in sample_set.split(0.3) for sample in side]
    assert len(ids) == len(set(ids))
    left_out = sum(sample_set.left_out.values(), Counter())
    assert (len(ids) + left_out.total(), left_out["duplicate"] > 15) == (44, True)


def test_a_benchmarks_prompts_are_on_neither_side_and_cost_only_the_training(validated):
    first = validated.stages()
    trained(first)
    leaked = list(read_rows(first.tokenize()))[:6]
    (validated.folder / "exam.txt").write_text(
        "\n".join(json.loads(row["messages"])[0]["content"].upper() for row in leaked)
    )

    stages = validated.stages(f"training.exclude={validated.folder / 'exam.txt'}")
    assert (stages.validate().cached, trained(stages).cached) == (True, False)
    assert stages.sample_set().left_out["sums"]["benchmark"] == 6
    assert not {s.sample_id for side in stages.sample_set().split(0.3) for s in side} & {r["sample_id"] for r in leaked}


def test_each_side_gets_a_prompt_and_a_single_prompt_is_explained(validated):
    sample_set = validated.stages().sample_set()
    assert len(sample_set.split(1e-9)[1]) == len(sample_set.split(1 - 1e-9)[0]) == 1
    with pytest.raises(DataError, match="two different prompts"):
        trained(validated.stages(f"datasets=[{{name: sums, source: {validated.folder / 'sums.jsonl'}, limit: 1}}]"))


def test_the_export_has_sglangs_layout(validated):
    stages = validated.stages()
    folder = Path(stages.export().uri)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())

    norms = ["norm", "fc_norm.0", "fc_norm.1", "fc_norm.2"]
    norms += [f"midlayer.{name}" for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")]
    assert {name: tuple(weight.shape) for name, weight in weights.items()} == {
        "d2t": (128,),
        "t2d": (320,),
        "fc.weight": (64, 192),
        "lm_head.weight": (128, 64),
        "midlayer.self_attn.q_proj.weight": (128, 128),
        "midlayer.self_attn.k_proj.weight": (64, 128),
        "midlayer.self_attn.v_proj.weight": (64, 128),
        "midlayer.self_attn.o_proj.weight": (64, 128),
        "midlayer.mlp.gate_proj.weight": (128, 64),
        "midlayer.mlp.up_proj.weight": (128, 64),
        "midlayer.mlp.down_proj.weight": (64, 128),
        **{f"{name}.weight": (64,) for name in norms},
    }
    assert all(torch.equal(weights[name], weight) for name, weight in contents(trained(stages))["model"].items())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert (config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]) == (8, 4, 16)
    assert (config["vocab_size"], config["draft_vocab_size"], config["max_position_embeddings"]) == (320, 128, 512)
    assert config["rope_theta"] == AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] == 10_000
    assert "--speculative-algorithm EAGLE3 --speculative-draft-model-path ." in (folder / "README.md").read_text()


def test_d2t_gives_the_commonest_tokens_of_the_training_side(validated):
    stages = validated.stages("training.draft_vocab_size=8", "training.held_out=0.5")
    weights = safetensors.torch.load_file(Path(stages.export().uri, "model.safetensors"))
    training = {sample.sample_id for sample in stages.sample_set().split(0.5)[0]}
    rows = [row for name in ("sums", "stories") for row in read_rows(stages.generate(name))]
    tokens = torch.tensor([token for row in rows if row["sample_id"] in training for token in row["output_ids"]])
    counts, chosen = tokens.bincount(minlength=320), torch.arange(8) + weights["d2t"]

    assert torch.equal(chosen, weights["t2d"].nonzero().flatten())
    assert counts[chosen].min() >= counts[~weights["t2d"]].max()


TARGETS = {"llama": None, "qwen3": Qwen3Config(**TINY, head_dim=32), "deepseek": TINY_DEEPSEEK}


@pytest.mark.parametrize(("family", "temperature"), [("llama", 0), ("llama", 0.3), ("qwen3", 0), ("deepseek", 0)])
def test_the_live_loop_gives_plain_decoding_and_the_replays_tau(validated, family, temperature):
    validated.write_prompts("sums", 120)
    model = save_tiny_model(validated.folder / "model", TARGETS[family])
    overrides = ["training.epochs=5", "evaluation.live_samples=12", "extraction.shard_mb=1", "generation.shard_rows=64"]
    report = validated.stages(f"target.model={model}", f"generation.temperature={temperature}", *overrides).evaluate()

    live = report["live"]
    assert live["tau"] > 1.2  # Else equal figures would say little.
    assert live["identical_outputs"] >= (8 if ON_GPU else 12)
    assert live["tau"] == pytest.approx(live["replay_tau"], rel=0.1 if ON_GPU else 0.02)
    for count in ("samples", "steps", "tokens"):
        assert report[count] == sum(dataset[count] for dataset in report["by_dataset"].values())
    assert len(report["by_position"]) == 3
