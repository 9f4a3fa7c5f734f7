"""speculators' EAGLE-3 or DSpark on the quality run's training samples, scored by our replay. See docs/benchmarks.md.

The model, loss, optimizers and schedule are speculators', with the defaults of its training script. Only the loop is
here, since its own needs a GPU and a dataset in its format.

Those defaults include Muon and a frozen head, and no noise on the states, which `--noise 0.05` adds. Its DSpark has our
size and as many anchors. EAGLE-3 trains for four epochs, and DSpark for three. EAGLE-3's reported prompts are held out
from the rows after each file's 256th, which played no part in choosing the settings.
"""

import argparse
import tempfile
from typing import Any

import torch
from quality_store import StoredRun, parser_with_overrides
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import create_transformer_layer_config
from speculators.train.config.schema import TrainConfig
from speculators.train.data import CollateFn
from speculators.train.optimizers import build_optimizers
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel
from transformers import get_linear_schedule_with_warmup

from draftmill.drafters.block.initialise import choose_mask_token
from draftmill.drafters.eagle3.initialise import most_frequent_tokens
from draftmill.drafters.stored import load_trained
from draftmill.drafters.warm_start import warm_start
from draftmill.evaluation.replay import replayed
from draftmill.runtime.devices import KERNELS_FOR_VARYING_SHAPES, compute_dtype, default_device
from draftmill.runtime.grouping import group_within
from draftmill.samples.sources import StoredStates, read_copies
from draftmill.stages.train import training_spec
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized
from draftmill.target.weights import read_embedding
from draftmill.training.muon import orthogonalized

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"


def in_their_format(sample: SampleStates) -> dict[str, Tensor]:
    """The rows that we don't store are zeros, which no loss reads."""
    length = len(sample.token_ids)
    return {
        "input_ids": sample.token_ids.long(),
        "hidden_states": F.pad(dequantized(sample.aux), (0, 0, 0, 1)),
        "verifier_last_hidden_states": F.pad(dequantized(sample.final), (0, 0, sample.prompt_length - 1, 1)),
        "loss_mask": (torch.arange(length) >= sample.prompt_length) & (torch.arange(length) < length - 1),
        "lengths": torch.tensor([length]),
        "position_ids": torch.arange(length),
    }


def new_dspark(run: StoredRun, options: dict[str, Any]) -> Any:
    """It has our drafter's sizes, mask token and whole vocabulary."""
    ours, target = run.drafter.config, run.target
    config = create_transformer_layer_config(target.model, ours.depth, "qwen3", "silu", options["sliding_window"], [])
    config.num_key_value_heads = ours.num_kv_heads
    own = {"verifier_name_or_path": target.model, "target_layer_ids": ours.layers, "draft_vocab_size": ours.vocab_size}
    own |= {"block_size": ours.drafts, "markov_rank": ours.rank}
    own["mask_token_id"] = choose_mask_token(read_embedding(target), run.sample_set.outputs(run.sides()[0]))
    return DSparkDraftModel.from_training_args(config, **options | own)


def new_eagle3(run: StoredRun, options: dict[str, Any]) -> Any:
    target, layers = run.target, run.sample_set.layers
    size = run.drafter.config.draft_vocab_size
    vocabulary = most_frequent_tokens(run.sample_set.outputs(run.sides()[0]), target.shape.vocab_size, size)
    config = create_transformer_layer_config(target.model, 1, "llama", "silu", options["sliding_window"], [])
    t2d = torch.zeros(target.shape.vocab_size, dtype=torch.bool).index_fill_(0, vocabulary, True)
    own = {"verifier_name_or_path": target.model, "target_layer_ids": layers, "draft_vocab_size": len(vocabulary)}
    d2t = vocabulary - torch.arange(len(vocabulary))
    return Eagle3DraftModel.from_training_args(config, **options | own | {"t2d": t2d, "d2t": d2t})


def train(peer: Any, batches: list[list[SampleStates]], options: dict[str, Any], anchors: int, noise: float) -> None:
    """`anchors` is our DSpark's limit for each sample, and 0 for EAGLE-3."""
    optimizers = build_optimizers(peer, argparse.Namespace(**options))
    schedules = [get_linear_schedule_with_warmup(each, len(batches) // 100, len(batches)) for each in optimizers]
    loss_options, dtype = peer.get_trainer_kwargs(**options)[0], compute_dtype(DEVICE)
    for samples in batches:
        rows = sum(len(sample.aux) + bool(anchors) for sample in samples)
        if anchors:  # It learns from as many blocks as ours does.
            loss_options["max_anchors"] = sum(min(anchors, len(sample.final) - 1) for sample in samples)
        collate = CollateFn(rows, peer.hidden_size, dtype=dtype, preprocess=None if anchors else shift_batch)
        batch = collate([in_their_format(sample) for sample in samples])
        inputs = {key: value.to(DEVICE) for key, value in batch.items() if key != "error_records"}
        if noise:
            inputs["hidden_states"] += torch.empty_like(inputs["hidden_states"]).uniform_(-noise, noise)
        # No two batches have one shape, so compiling and cuDNN's plans would be paid for at every step.
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(KERNELS_FOR_VARYING_SHAPES),
            torch.autocast(DEVICE.type, enabled=ON_GPU, dtype=torch.bfloat16),
        ):
            _, loss, _ = peer(**inputs, **loss_options)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        for each in (*optimizers, *schedules):
            each.step()
        peer.zero_grad()


def taus_of(run: StoredRun, model: Any) -> dict[str, float]:
    family = run.drafter.family
    length = run.recipe.evaluation.for_drafter(family.draft_length(run.drafter.config)).draft_length
    drafter = family.drafter(model, run.target, DEVICE)
    scored = dict(zip(("validation", "held out"), run.sides()[1:], strict=True))
    return {key: replayed(drafter, read_copies(StoredStates(), side), length).tau or 0 for key, side in scored.items()}


def train_and_score(run: StoredRun, rate: float, noise: float = 0) -> dict[str, float]:
    """Trains speculators' drafter for as many epochs as ours would have, in batches of the same size."""
    # torch's Muon makes the same iterations in bf16, which takes a CPU hours.
    torch.optim._muon._zeropower_via_newtonschulz = lambda gradient, *_: orthogonalized(gradient)
    settings, name = run.drafter.settled, run.drafter.family_name
    torch.manual_seed(settings.seed)
    options = TrainConfig(speculator_type=name).flatten() | {"lr": rate, "muon_lr": rate}
    options |= {"draft_attn_impl": "sdpa", "loss_implementation": "fused" if ON_GPU else "eager"}
    peer = {"eagle3": new_eagle3, "dspark": new_dspark}[name](run, options).to(DEVICE, torch.float32)
    peer.verifier_norm = torch.nn.Identity()  # Our final states have been through it.
    training = read_copies(StoredStates(), run.sides()[0])
    epochs = ([training[i] for i in torch.randperm(len(training))] for _ in range(settings.epochs))
    batches = [b for epoch in epochs for b in group_within(epoch, settings.batch_tokens, lambda s: len(s.token_ids))]
    train(peer, batches, options, run.drafter.hyperparameters.anchors, noise)
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        return taus_of(run, warm_start(folder, run.target).load(run.target))


def main() -> None:
    parser = parser_with_overrides(__doc__)
    parser.add_argument("learning_rates", type=float, nargs="*")
    parser.add_argument("--noise", type=float, default=0, help="on the states; it was 0.05 until 0.9.0 dropped it")
    arguments = parser.parse_args()
    run = StoredRun(arguments.overrides, arguments.recipe)
    for rate in arguments.learning_rates:
        print(f"speculators at {rate:g}: τ {train_and_score(run, rate, arguments.noise)}", flush=True)
    if ours := run.store.find(training_spec(run.drafter, run.sample_set)):
        print(f"draftmill: τ {taus_of(run, load_trained(ours))}")


if __name__ == "__main__":
    main()
