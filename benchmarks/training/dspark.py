"""DSpark's step for step.py: ours, SpecForge's and speculators', at one size and with one number of anchors."""

import argparse
from collections.abc import Callable
from types import SimpleNamespace

import torch
from peers import stub_unused_imports
from shapes import DEVICE, SHAPES, Lengths, normal, random_sample
from torch import Tensor, nn
from transformers import Qwen3Config

from draftmill.drafters.block.config import BlockConfig
from draftmill.drafters.block.family import DSparkFamily
from draftmill.drafters.block.formats import encode_config
from draftmill.drafters.family import TrainingSetup
from draftmill.drafters.hyperparameters import TOKENS, shared_defaults
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.runtime.devices import compute_dtype
from draftmill.target import Shape
from draftmill.training.trainer import Schedule, Trainer

Peer = tuple[nn.Module, Callable[[Tensor, int], Tensor]]
"""A model, and its loss for a mask of supervised tokens and the number of anchors that they give."""

ANCHORS, LAYERS = 512, [2, 10, 18, 26, 33]
DTYPE, ON_GPU = compute_dtype(DEVICE), DEVICE.type == "cuda"


def prepare(trainer: str, name: str, options: argparse.Namespace) -> Callable[[Lengths], Callable[[], object]]:
    """Gives a function from a batch's lengths to a step. All batches have as many tokens."""
    hidden, mlp, heads, kv_heads, vocabulary, _ = SHAPES[name]
    shape = Shape(
        36, hidden, mlp, heads, kv_heads, 128, vocabulary, 65536, 1e-6, {"rope_type": "default", "rope_theta": 1e4}
    )
    family, given = DSparkFamily(), TrainingSettings(initialisation="random", fp8=trainer == "fp8")
    published = shared_defaults(given, shape, TOKENS[-1]) | family.defaults(given, shape, TOKENS[-1], None)
    settings = SettledTraining(**given.model_dump() | published | {"anchors": ANCHORS, "long_context": 0})
    config, table = family.configure(settings, shape, LAYERS), 0.02 * normal(vocabulary, hidden).to(DTYPE)

    if trainer in ("bf16", "fp8"):
        tensors = {"embedding": table.cpu(), "head": table, "mask_token": 0}
        setup = TrainingSetup(config, family.hyperparameters(settings, shape, config), tensors)
        ours = Trainer(family.trainable(setup, DEVICE), Schedule(0.6 / hidden, 0.05, 100), settings.optimizer, 0)

        def our_step(lengths: Lengths) -> Callable[[], object]:
            samples = [random_sample(config, lengths.prompt, lengths.tokens, str(n)) for n in range(lengths.samples)]
            batch, run = ours.trainable.pack(samples), ours.step if options.optimizer else ours.compute_gradients
            return lambda: run([batch], len(batch.spans))

        return our_step

    stub_unused_imports()
    fields = encode_config(config, 0, SimpleNamespace(dtype="bfloat16", shape=shape), [layer - 1 for layer in LAYERS])
    size = options.samples, options.tokens
    inputs = torch.randint(vocabulary, size, device=DEVICE), normal(*size, len(LAYERS) * hidden), normal(*size, hidden)
    peer = {"specforge": _specforge, "speculators": _speculators}[trainer]
    model, loss_for = peer(config, Qwen3Config.from_dict(fields), table, inputs[0], *(x.to(DTYPE) for x in inputs[1:]))

    def their_step(lengths: Lengths) -> Callable[[], object]:
        supervised = (torch.arange(lengths.tokens, device=DEVICE) >= lengths.prompt).repeat(lengths.samples, 1)
        anchors = lengths.samples * min(ANCHORS, lengths.tokens - lengths.prompt - 1)
        return lambda: (model.zero_grad(), loss_for(supervised, anchors).backward())

    return their_step


def _specforge(config: BlockConfig, qwen: Qwen3Config, table: Tensor, ids: Tensor, aux: Tensor, final: Tensor) -> Peer:
    from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
    from specforge.modeling.draft.dspark import DSparkDraftModel

    qwen._attn_implementation = attention = "flex_attention" if ON_GPU else "sdpa"
    with DEVICE:
        drafter = DSparkDraftModel(qwen).to(DTYPE)
    head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")
    head.weight = nn.Parameter(table, requires_grad=False)
    embedding = nn.Embedding.from_pretrained(table.clone())
    model = OnlineDSparkModel(drafter, head, embedding, 0, config.drafts, attention, ANCHORS, loss_decay_gamma=4)

    def loss(supervised: Tensor, _: int) -> Tensor:
        states = (tensor.view(*supervised.shape, -1) for tensor in (aux, final))
        return model(ids.view_as(supervised), next(states), supervised.float(), next(states))[0]

    return model, loss


def _speculators(config: BlockConfig, qwen: Qwen3Config, _: Tensor, ids: Tensor, aux: Tensor, final: Tensor) -> Peer:
    """It packs the samples into one sequence, so its limit of anchors is for all of them. It pads to that limit."""
    from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
    from speculators.train.config.schema import TrainConfig

    qwen._attn_implementation = "simple_flex_attention" if ON_GPU else "eager"
    sizes = {"draft_vocab_size": config.vocab_size, "block_size": config.drafts, "markov_rank": config.rank}
    settings = DSparkSpeculatorConfig(
        transformer_layer_config=qwen, aux_hidden_state_layer_ids=LAYERS, mask_token_id=0, **sizes
    )
    with DEVICE:
        model = DSparkDraftModel(settings).to(DTYPE)
    for weight in model.parameters():
        weight.data.copy_(0.02 * normal(*weight.shape) if weight.dim() > 1 else 1)
    keys = TrainConfig(speculator_type="dspark").flatten()
    keywords = model.get_trainer_kwargs(**keys | {"loss_implementation": "fused" if ON_GPU else "eager"})[0]
    if torch.__version__ < "2.12":  # Its fused losses run there, but can't be traced into the compiled graph.
        losses = keywords["loss_config"].items()
        keywords["loss_config"] = {name: (torch.compiler.disable(loss), weight) for name, (loss, weight) in losses}
        keywords["tv_loss_fn"] = torch.compiler.disable(keywords["tv_loss_fn"])

    def loss(supervised: Tensor, anchors: int) -> Tensor:
        documents = torch.arange(len(supervised), device=DEVICE)[:, None].expand_as(supervised)
        packed = (tensor.flatten(0, 1)[None] for tensor in (aux, ids, supervised, final, documents))
        return model(*packed, **keywords | {"max_anchors": anchors})[1]

    return model, loss
