"""DSpark, DFlash and DFlash2 as drafter families."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftmill.drafters.block.batch import group_rows_on_gpu
from draftmill.drafters.block.config import (
    DFLASH,
    DFLASH2,
    DSPARK,
    BlockConfig,
    default_layers,
    default_sizes,
    default_training,
    new_config,
)
from draftmill.drafters.block.drafting import BlockDrafter
from draftmill.drafters.block.formats import (
    decode_config,
    decode_weights,
    encode_config,
    encode_weights,
    ignored_options,
)
from draftmill.drafters.block.initialise import choose_mask_token, first_model, fit, starts_from_fits
from draftmill.drafters.block.layouts import ARCHITECTURES, is_read_by, kind_of
from draftmill.drafters.block.model import BlockModel, WorkingWeights
from draftmill.drafters.block.training import BlockTrainable
from draftmill.drafters.family import DrafterFamily, Export, TrainingCost, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.engines import TokenIds
from draftmill.engines.serving import Speculation
from draftmill.recipe import GenerationSettings, SettledTraining, TrainingSettings
from draftmill.store.states import SampleStates
from draftmill.target import Shape, Target, defaults
from draftmill.target.weights import read_embedding, read_head


class _BlockFamily(DrafterFamily[BlockConfig, BlockModel]):
    config_type = BlockConfig
    algorithm = "DFLASH"
    refused_files = ("mask_embedding.pt",)
    kind: str

    def choose_layers(self, shape: Shape, offered: Sequence[int] | None) -> Sequence[int]:
        return offered or default_layers(shape)

    def defaults(
        self, settings: TrainingSettings, shape: Shape, tokens: int, saved: BlockConfig | None
    ) -> dict[str, Any]:
        training = default_training(self.kind, shape, tokens)
        if saved is None:
            return training | default_sizes(shape, tokens)
        slides_everywhere = all(saved.visibility(layer)[0] for layer in range(saved.depth))
        return training | {"long_context": 0} if slides_everywhere else training

    def configure(self, settings: SettledTraining, shape: Shape, layers: Sequence[int]) -> BlockConfig:
        return new_config(self.kind, settings, shape, layers)

    def hyperparameters(self, settings: SettledTraining, shape: Shape, config: BlockConfig) -> Hyperparameters:
        assert settings.anchors
        filled = Hyperparameters.resolve(settings, shape)
        filled = replace(filled, anchors=settings.anchors, draft_weights=settings.draft_weights)
        # These are fixed, so that a change to these keys for EAGLE-3 does not train this drafter again.
        return replace(filled, unroll_steps=1, train_head=False)

    def training_cost(self, config: BlockConfig, hyperparameters: Hyperparameters, shape: Shape) -> TrainingCost:
        """Counts multiplications for one token, where answers have half the usual limit of tokens."""
        drawn = min(1, 2 * hyperparameters.anchors / defaults.max_new_tokens(GenerationSettings(), shape))
        layer = config.hidden_size * (3 * config.intermediate_size + 2 * config.num_heads * config.head_dim)
        own = drawn * config.drafts * (3 * config.depth * layer + 2 * config.hidden_size * config.vocab_size)
        eagle3_head = config.hidden_size * min(8 * config.hidden_size, 32_000, config.vocab_size)
        eagle3 = TrainingSettings().unroll_steps * 3 * (layer + eagle3_head)
        # The context's rows hold about as much as one layer's.
        group_rows = config.block_rows(group_rows_on_gpu(config.hidden_size))
        return TrainingCost(config.depth * group_rows + hyperparameters.batch_tokens, own / eagle3)

    def new_model(self, config: BlockConfig) -> BlockModel:
        return BlockModel(config)

    def frozen_tensors(
        self, config: BlockConfig, target: Target, outputs: Iterable[TokenIds], start: BlockModel | None
    ) -> dict[str, Any]:
        embedding, head = _read_tables(config, target)
        mask_token = int(start.mask_token) if start else choose_mask_token(embedding, outputs)
        return {"embedding": embedding, "head": head, "mask_token": mask_token}

    def needs_fits(self, hyperparameters: Hyperparameters) -> bool:
        return starts_from_fits(hyperparameters) or bool(hyperparameters.state_loss or hyperparameters.state_noise)

    def fit(self, setup: TrainingSetup[BlockConfig], states: Sequence[SampleStates]) -> dict[str, Any]:
        return fit(setup, states)

    def trainable(self, setup: TrainingSetup[BlockConfig], device: torch.device) -> BlockTrainable:
        model = first_model(setup)
        settings = setup.hyperparameters
        tensors = setup.tensors
        tables = tensors["embedding"], tensors["head"]
        weights = WorkingWeights(model, *tables, settings.logit_cap, device, fp8=settings.fp8)
        noise, metric, basis = map(tensors.get, ("aux_noise", "state_metric", "markov_basis"))
        return BlockTrainable(weights, settings, noise, metric, basis, setup.source_texts)

    def drafter(self, model: BlockModel, target: Target, device: torch.device) -> BlockDrafter:
        return BlockDrafter(WorkingWeights(model, *_read_tables(model.config, target), target.shape.logit_cap, device))

    def draft_length(self, config: BlockConfig) -> int:
        return config.drafts

    def draft_passes(self, draft_length: int) -> int:
        return 1

    def speculation(self, config: BlockConfig, path: str, draft_length: int) -> Speculation:
        return Speculation(self.algorithm, path, draft_length)

    def ignored_options(self, config: BlockConfig, backend: str) -> list[str]:
        return ignored_options(config, backend)

    def export(
        self, config: BlockConfig, weights: dict[str, Tensor], target: Target, backend: str, layer_ids: Sequence[int]
    ) -> Export:
        engines = [title for title in ("SGLang", "vLLM") if not self.ignored_options(config, title.lower())]
        return Export(
            encode_config(config, int(weights["mask_token"]), target, layer_ids),
            encode_weights(weights, target.dtype, read_head(target) if config.draft_vocab_size else None),
            {
                "Decoder layers": str(config.depth),
                "Trained to draft": f"{config.drafts} tokens a pass",
                "This layout is read by": " and ".join(engines),
            },
        )

    def recognises(self, saved: Mapping[str, Any]) -> bool:
        return kind_of(saved) == self.kind

    def saved_classes(self) -> Sequence[str]:
        return [ARCHITECTURES[self.kind]]

    def is_read_as_saved(self, saved: Mapping[str, Any], backend: str) -> bool:
        return is_read_by(saved, backend)

    def read_config(self, saved: Mapping[str, Any], target: Target) -> tuple[BlockConfig, str | None]:
        return self.for_target(decode_config(saved, self.kind, target.shape), target), None

    def read_weights(self, config: BlockConfig, tensors: Mapping[str, Tensor], target: Target) -> BlockModel:
        return decode_weights(config, tensors, target)

    def overruled_keys(self, config: BlockConfig, settings: TrainingSettings, source: str) -> list[str]:
        own = {"depth": config.depth, "kv_heads": config.num_kv_heads, "block_drafts": config.drafts}
        return [
            f"training.{key} is {taken}, as in {source}, and not {getattr(settings, key)}"
            for key, taken in own.items()
            if getattr(settings, key) not in (None, taken)
        ]


class DFlashFamily(_BlockFamily):
    title = "DFlash"
    kind = DFLASH


class DFlash2Family(_BlockFamily):
    title = "DFlash2"
    kind = DFLASH2


class DSparkFamily(_BlockFamily):
    title = "DSpark"
    kind = DSPARK
    algorithm = "DSPARK"

    def for_target(self, config: BlockConfig, target: Target) -> BlockConfig:
        """SGLang's DSpark worker calls the target's own embedding module. Its DFlash worker undoes the scale."""
        return replace(
            config, scaled_embedding=target.family.scales_embedding and self.algorithm in target.family.numbering
        )


def _read_tables(config: BlockConfig, target: Target) -> tuple[Tensor, Tensor]:
    embedding = read_embedding(target)
    return embedding * config.hidden_size**0.5 if config.scaled_embedding else embedding, read_head(target)
