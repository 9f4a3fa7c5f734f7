"""Random block drafters for the tiny targets, and their states and gradients."""

import json
from dataclasses import replace

import torch

from draftmill.drafters.block.batch import pack
from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.registry import family_named
from draftmill.engines.registry import SERVING_BACKENDS
from tests.support.training import planned

KINDS = ("dspark", "dflash", "dflash2")
LAYERS = [1, 3, 4, 6]
MASK_TOKEN = 317
CPU = torch.device("cpu")


@torch.no_grad()
def scrambled(module):
    """Sharp attention, uneven norms and heads that matter, so that any difference in the maths shows."""
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        if not name.startswith(("embed_tokens", "lm_head", "verifier")):
            weight.uniform_(0.5, 1.5) if weight.dim() == 1 else weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
    return module


def random_model(kind, target, **changes):
    family = family_named(kind)
    config = planned(kind, target, LAYERS, kv_heads=target.shape.num_kv_heads).config
    return scrambled(family.new_model(replace(config, mask_token_id=MASK_TOKEN, **changes)))


def trainable_of(model, target, tensors=None, device=CPU, source_texts=(), **keys):
    family, settings = (
        family_named(model.config.kind),
        planned(model.config.kind, target, **{"long_context": 0} | keys).settled,
    )
    tensors = family.frozen_tensors(model.config, target, [], model) | (tensors or {})
    hyperparameters = family.hyperparameters(settings, target.shape, model.config)
    setup = TrainingSetup(model.config, hyperparameters, tensors | {INITIAL_WEIGHTS: model.state_dict()}, source_texts)
    return family.trainable(setup, device)


def loss_and_gradients(trainable, batches, step=0):
    trainable.allocate_gradients()
    rows = sum(len(sample.final) - 1 for batch in batches for sample in batch)
    loss, _ = trainable.add_gradients(map(trainable.pack, batches), rows, step)
    return loss, {name: weight.grad for name, weight in trainable.model.named_parameters()}


def drafter_of(model, target):
    return family_named(model.config.kind).drafter(model, target, CPU)


@torch.no_grad()
def states_of(model, target, sample):
    """[anchors, drafts, hidden]"""
    weights, drafts = drafter_of(model, target).weights, model.config.drafts
    batch = pack([sample], weights.embedding, CPU)
    context = weights.backbone.read_context(batch.aux, batch.positions)
    groups = batch.groups(torch.arange(len(batch.spans)), drafts)
    return torch.cat([weights.backbone.run(context, blocks) for blocks, _ in groups]).unflatten(0, (-1, drafts))


def save(folder, model, target, backend="sglang", **changes):
    family = family_named(model.config.kind)
    ids = SERVING_BACKENDS[backend].layer_ids(target, model.config.layers, family.algorithm)
    export = family.export(model.config, model.state_dict(), target, backend, ids)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(export.config | changes))
    (folder / "model.safetensors").write_bytes(export.weights)
    return folder
