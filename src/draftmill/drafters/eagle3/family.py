"""EAGLE-3 as a drafter family."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftmill.drafters.eagle3.config import Eagle3Config, default_sizes, new_config
from draftmill.drafters.eagle3.drafting import Eagle3Drafter
from draftmill.drafters.eagle3.formats import (
    EMBEDDING,
    HEAD,
    LLAMA_CLASS,
    MLA_CLASS,
    decode_weights,
    has_plain_name,
    is_read_by,
    options_ignored_by_sglang,
    options_ignored_by_vllm,
    overruled_keys,
    read_config,
    sglang_config,
    sglang_weights,
    vllm_config,
    vllm_weights,
)
from draftmill.drafters.eagle3.initialise import first_model, fit, most_frequent_tokens, needs_fits
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.training import Eagle3Trainable
from draftmill.drafters.family import EXPORTED_DRAFT_LENGTH, DrafterFamily, Export, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters, is_bound_by_products
from draftmill.engines import TokenIds
from draftmill.engines.serving import Speculation
from draftmill.errors import RecipeError
from draftmill.nn.losses import LOSSES, StateLoss
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.store.states import SampleStates
from draftmill.target import Shape, Target, defaults
from draftmill.target.weights import read_embedding, read_head

LAYER_COUNT = 3


class Eagle3Family(DrafterFamily[Eagle3Config, Eagle3Model]):
    title = "EAGLE-3"
    config_type = Eagle3Config

    def choose_layers(self, shape: Shape, offered: Sequence[int] | None) -> Sequence[int]:
        return offered if offered and len(offered) == LAYER_COUNT else defaults.usual_layers(shape)

    def defaults(
        self, settings: TrainingSettings, shape: Shape, tokens: int, saved: Eagle3Config | None
    ) -> dict[str, Any]:
        cheaper = {"fp8": True, "sampled_unroll": True} if is_bound_by_products(shape, tokens) else {}
        if saved is None:
            return cheaper | default_sizes(settings, shape, tokens)
        return cheaper | {"long_context": 0} if saved.window else cheaper

    def configure(self, settings: SettledTraining, shape: Shape, layers: Sequence[int]) -> Eagle3Config:
        return new_config(settings, shape, layers)

    def hyperparameters(self, settings: SettledTraining, shape: Shape, config: Eagle3Config) -> Hyperparameters:
        if settings.loss not in LOSSES:
            raise RecipeError(f"training.loss: only block drafters have {settings.loss}")
        if not settings.train_head and settings.initialisation == "random" and not settings.init:
            raise RecipeError("training.train_head: with training.initialisation: random, the head would stay random")
        is_sampled = bool(settings.sampled_unroll) and settings.unroll_steps > 2
        filled = replace(Hyperparameters.resolve(settings, shape), sampled_unroll=is_sampled)
        lacks_lookup_heads = config.mla and filled.initialisation == "lookup"
        return replace(filled, initialisation="head") if lacks_lookup_heads else filled

    def new_model(self, config: Eagle3Config) -> Eagle3Model:
        return Eagle3Model(config)

    def frozen_tensors(
        self, config: Eagle3Config, target: Target, outputs: Iterable[TokenIds], start: Eagle3Model | None
    ) -> dict[str, Any]:
        if start:
            vocabulary = start.t2d.nonzero().flatten()
        else:
            vocabulary = most_frequent_tokens(outputs, config.vocab_size, config.draft_vocab_size)
        return {
            "vocabulary": vocabulary,  # [draft vocabulary]: rising target ids
            "embedding": read_embedding(target),  # [vocabulary, hidden]
            "teacher_head": read_head(target)[vocabulary],  # [draft vocabulary, hidden]
        }

    def needs_fits(self, hyperparameters: Hyperparameters) -> bool:
        return needs_fits(hyperparameters)

    def fit(self, setup: TrainingSetup[Eagle3Config], states: Sequence[SampleStates]) -> dict[str, Any]:
        return fit(setup, states)

    def trainable(self, setup: TrainingSetup[Eagle3Config], device: torch.device) -> Eagle3Trainable:
        model = first_model(setup)
        settings = setup.hyperparameters
        tensors = setup.tensors
        model.lm_head.requires_grad_(settings.train_head)
        return Eagle3Trainable(
            model,
            tensors["embedding"],
            tensors["teacher_head"],
            settings.unroll_steps,
            device,
            fp8=settings.fp8,
            objective=settings.objective,
            state_loss=StateLoss(*tensors["state_loss"]) if tensors.get("state_loss") else None,
            aux_noise=tensors.get("aux_noise"),
            logit_cap=settings.logit_cap,
            long_context=settings.long_context,
            sampled_unroll=settings.sampled_unroll,
            seed=settings.seed,
        )

    def drafter(self, model: Eagle3Model, target: Target, device: torch.device) -> Eagle3Drafter:
        return Eagle3Drafter(model, read_embedding(target), device)

    def draft_passes(self, draft_length: int) -> int:
        return draft_length

    def speculation(self, config: Eagle3Config, path: str, draft_length: int) -> Speculation:
        return Speculation("EAGLE3", path, draft_length, uses_mla=bool(config.mla))

    def ignored_options(self, config: Eagle3Config, backend: str) -> list[str]:
        return options_ignored_by_vllm(config) if backend == "vllm" else options_ignored_by_sglang(config)

    def export(
        self, config: Eagle3Config, weights: dict[str, Tensor], target: Target, backend: str, layer_ids: Sequence[int]
    ) -> Export:
        rows = {"Draft vocabulary": f"{config.draft_vocab_size:,} of {config.vocab_size:,} tokens"}
        if backend != "vllm":
            fields = sglang_config(config, layer_ids, target.dtype)
            return Export(fields, sglang_weights(weights, target.dtype), rows)
        if not config.mla:  # Without it, speculators can run on memory that it never filled. vLLM drops the copy.
            weights = weights | {EMBEDDING: read_embedding(target)}
        fields = vllm_config(config, target, layer_ids, EXPORTED_DRAFT_LENGTH)
        return Export(fields, vllm_weights(weights, target.dtype), rows)

    def recognises(self, saved: Mapping[str, Any]) -> bool:
        names = f"{saved.get('architectures')} {saved.get('speculators_model_type')}"
        return "eagle3" in names.lower() or has_plain_name(saved)

    def saved_classes(self) -> Sequence[str]:
        return [LLAMA_CLASS, MLA_CLASS]

    def is_read_as_saved(self, saved: Mapping[str, Any], backend: str) -> bool:
        return is_read_by(saved, backend)

    def read_config(self, saved: Mapping[str, Any], target: Target) -> tuple[Eagle3Config, str | None]:
        return read_config(saved, target)

    def read_weights(self, config: Eagle3Config, tensors: Mapping[str, Tensor], target: Target) -> Eagle3Model:
        if config.draft_vocab_size == config.vocab_size and not any(name.endswith(HEAD) for name in tensors):
            tensors = {**tensors, HEAD: read_head(target)}  # Model-Optimizer leaves out a head that it shares.
        return decode_weights(config, tensors, read_embedding(target))

    def overruled_keys(self, config: Eagle3Config, settings: TrainingSettings, source: str) -> list[str]:
        return overruled_keys(config, settings, source)
