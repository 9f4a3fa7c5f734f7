"""A drafter family that draftmill knows nothing of. It reads five layers, and drafts all its tokens in one pass."""

from contextlib import nullcontext
from dataclasses import dataclass

import safetensors.torch
import torch
from pydantic import BaseModel, PositiveInt
from torch import nn
from torch.nn import functional as F

from draftmill.drafters import (
    INITIAL_WEIGHTS,
    Draft,
    DrafterFamily,
    Export,
    ReplayingDrafter,
    Speculation,
    StageSettings,
    allocate_flat_gradients,
    dequantized,
    walk,
)

LAYERS = [1, 2, 3, 5, 6]
BLOCK = 3
NO_LABEL = -100


class ToyOptions(BaseModel):
    width: PositiveInt | None = None


@dataclass(frozen=True)
class ToyConfig(StageSettings):
    hidden_size: int
    vocab_size: int
    layers: list[int]
    width: int


@dataclass(frozen=True)
class ToyBatch:
    aux: torch.Tensor  # [rows, layers * hidden]: the states at token t
    newest: torch.Tensor  # [rows]: token t + 1
    labels: torch.Tensor  # [rows, BLOCK]: the tokens after that


class ToyModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.fuse = nn.Linear(len(config.layers) * config.hidden_size, config.width)
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.heads = nn.Linear(config.width, BLOCK * config.vocab_size)

    def forward(self, aux, newest):
        state = self.fuse(F.rms_norm(aux.to(self.fuse.weight), aux.shape[-1:])) + self.embed(newest)
        return self.heads(state).unflatten(1, (BLOCK, -1))


class Toy(ReplayingDrafter):
    """It is its own trainable, drafter and session."""

    layers = ()

    def __init__(self, model, device):
        self.model, self.layers, self._device = model.to(device), model.config.layers, device

    def matrices(self):
        return [self.model.fuse.weight]

    def allocate_gradients(self):
        return allocate_flat_gradients(self.model)

    def pack(self, samples):
        aux = torch.cat([dequantized(sample.aux[sample.prompt_length - 1 : -1]) for sample in samples])
        outputs = [sample.token_ids[sample.prompt_length :].long() for sample in samples]
        labels = [F.pad(output[1:], (0, BLOCK - 1), value=NO_LABEL).unfold(0, BLOCK, 1) for output in outputs]
        tensors = aux, torch.cat([output[:-1] for output in outputs]), torch.cat(labels)
        return ToyBatch(*(tensor.to(self._device) for tensor in tensors))

    def add_gradients(self, batches, all_rows, step):
        totals = torch.zeros(2, device=self._device)
        for batch in batches:
            logits = self.model(batch.aux, batch.newest)
            loss = F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="sum") / all_rows
            loss.backward()
            totals += torch.stack([loss.detach(), (logits[:, 0].argmax(-1) == batch.labels[:, 0]).sum() / all_rows])
        return totals

    def refresh(self):
        """It multiplies by its master weights."""

    @torch.no_grad()
    def replay(self, samples, draft_length):
        counts = []
        for sample in samples:
            batch = self.pack([sample])
            hits = self.model(batch.aux, batch.newest).argmax(-1) == batch.labels
            counts.append(walk(hits[:, :draft_length].cumprod(1).sum(1).tolist(), sample.prompt_length, draft_length))
        return counts

    def session(self):
        return nullcontext(self)

    @torch.no_grad()
    def propose(self, tokens, aux, length):
        return Draft(
            self.model(aux[-1:], torch.tensor(tokens[-1:], device=self._device))[0, :length].argmax(-1).tolist()
        )


class ToyFamily(DrafterFamily[ToyConfig, ToyModel]):
    title = "Toy"
    config_type = ToyConfig
    options_type = ToyOptions

    def choose_layers(self, shape, offered):
        return offered or LAYERS

    def configure(self, settings, shape, layers):
        return ToyConfig(shape.hidden_size, shape.vocab_size, list(layers), settings.options.width or shape.hidden_size)

    def new_model(self, config):
        return ToyModel(config)

    def frozen_tensors(self, config, target, outputs, start):
        return {}

    def trainable(self, setup, device):
        torch.manual_seed(setup.hyperparameters.seed)
        model = ToyModel(setup.config)
        if INITIAL_WEIGHTS in setup.tensors:
            model.load_state_dict(setup.tensors[INITIAL_WEIGHTS])
        return Toy(model, device)

    def drafter(self, model, target, device):
        return Toy(model, device)

    def draft_passes(self, draft_length):
        return 1

    def speculation(self, config, path, draft_length):
        return Speculation("TOY", path, draft_length)

    def export(self, config, weights, target, backend, layer_ids):
        return Export({"toy": config.as_settings(), "layer_ids": layer_ids}, safetensors.torch.save(weights))

    def recognises(self, saved):
        return "toy" in saved

    def read_config(self, saved, target):
        return ToyConfig.from_settings(saved["toy"]), None

    def read_weights(self, config, tensors, target):
        model = ToyModel(config)
        model.load_state_dict(tensors)
        return model
