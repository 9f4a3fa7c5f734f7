"""The target in this process, run by transformers."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from draftmill.engines.protocol import Completion, ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.sampling import choose_tokens
from draftmill.engines.transformers_model import (
    has_plain_attention,
    load_model,
    new_cache,
    tree_inputs,
    use_grouped_attention,
)
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.runtime.devices import (
    KERNELS_FOR_VARYING_SHAPES,
    claim_device,
    compute_dtype,
    default_device,
    release_memory,
)
from draftmill.runtime.progress import raise_if_stopped
from draftmill.store.states import SampleStates
from draftmill.target import Target

logger = logging.getLogger(__name__)

Request = TypeVar("Request")

# A forward pass over this many tokens already fills the device, and holds every layer's states at once.
EXTRACTION_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
GPU_BATCH_SIZE = 512
"""On a GPU, a decoding step takes the time of its kernel launches, nearly whatever its batch."""


class TransformersEngine:
    kind = "transformers"

    def __init__(self, target: Target, settings: EngineSettings, device: torch.device | None = None) -> None:
        self._target = target
        self._settings = settings
        self._device = device or default_device()
        self._model: Any = None
        # One batch at a time: several would share the same cores and only add up their memory.
        self._lock = threading.Lock()

    def generate(
        self, groups: Iterable[Sequence[GenerationRequest]], sampling: Sampling, *, layers: Sequence[int] = ()
    ) -> Iterator[Completion]:
        for group in self._merged(groups):
            for batch in self._batches(group, lambda r: len(r.prompt_ids) + r.max_new_tokens):
                with self._running() as model:
                    completions = self._decode(model, batch, sampling, layers)
                yield from completions

    def extract(self, groups: Iterable[Sequence[ExtractionRequest]], layers: Sequence[int]) -> Iterator[SampleStates]:
        for group in groups:
            for batch in self._batches(group, lambda r: len(r.token_ids), EXTRACTION_BATCH_TOKENS[self._device.type]):
                with self._running() as model:
                    states = self._states(model, batch, layers)
                yield from states

    def verifier(self, layers: Sequence[int]) -> "CachedSequence":
        """Gives the target's side of a draft-and-verify loop, for one request."""
        return CachedSequence(self, layers)

    def release(self) -> None:
        with self._lock:
            if self._model is not None:
                self._model = None
                release_memory()

    @contextmanager
    def _running(self) -> Iterator[Any]:
        with self._lock:
            raise_if_stopped()
            try:
                if self._model is None:
                    self._model = self._load()
                with torch.no_grad(), sdpa_kernel(KERNELS_FOR_VARYING_SHAPES):
                    yield self._model
            except torch.OutOfMemoryError as error:
                remedy = "it needs a larger GPU" if self._model is None else "lower engine.batch_tokens"
                raise EngineError(f"{self._target.model} ran out of GPU memory; {remedy}") from error

    def _load(self) -> Any:
        claim_device()
        dtype = compute_dtype(self._device)
        logger.info("Loading %s on %s in %s", self._target.model, self._device, str(dtype).removeprefix("torch."))
        model = load_model(self._target, dtype)
        if has_plain_attention(model):
            use_grouped_attention(model)
        return model.to(self._device).eval()

    @property
    def _batch_size(self) -> int:
        is_open = self._device.type == "cuda" and "batch_size" not in self._settings.model_fields_set
        return GPU_BATCH_SIZE if is_open else self._settings.batch_size

    @cached_property
    def _batch_tokens(self) -> int:
        """Gives the recipe's, or on a GPU as many as take a quarter of the memory that the model leaves."""
        if self._device.type != "cuda" or "batch_tokens" in self._settings.model_fields_set:
            return self._settings.batch_tokens
        with self._running():
            free = torch.cuda.mem_get_info(self._device)[0]
        shape = self._target.shape
        # For each token: keys and values, every layer's state, and the MLP's activations; and its share of the mask.
        values = shape.num_layers * (2 * shape.num_kv_heads * shape.head_dim + shape.hidden_size)
        values += 3 * shape.intermediate_size + 2 * min(shape.context_length, 8192)
        return max(self._settings.batch_tokens, free // 4 // (2 * values))

    def _merged(self, groups: Iterable[Sequence[Request]]) -> Iterator[Sequence[Request]]:
        """Joins groups until they fill a GPU's batch. A CPU gains nothing by it, and would commit later."""
        merged: list[Request] = []
        for group in groups:
            merged += group
            if len(merged) >= self._batch_size or self._device.type != "cuda":
                yield merged
                merged = []
        yield merged

    def _batches(
        self, requests: Sequence[Request], length: Callable[[Request], int], max_tokens: int | None = None
    ) -> Iterator[list[Request]]:
        """Groups requests of like length, the longest first, so that too little memory shows at once."""
        ordered = sorted(requests, key=length, reverse=True)
        while ordered:
            budget = min(self._batch_tokens, max_tokens or self._batch_tokens)
            size = max(1, min(self._batch_size, budget // length(ordered[0])))
            yield ordered[:size]
            ordered = ordered[size:]

    def _decode(
        self, model: Any, batch: list[GenerationRequest], sampling: Sampling, layers: Sequence[int]
    ) -> list[Completion]:
        """Decodes without `model.generate`, which would apply the model's own penalties and share one seed in a
        batch."""
        width = max(len(request.prompt_ids) for request in batch)
        tokens = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(tokens)
        for row, request in enumerate(batch):  # Padded on the left, so that every row's next token is the last column.
            tokens[row, -len(request.prompt_ids) :] = torch.tensor(request.prompt_ids)
            mask[row, -len(request.prompt_ids) :] = 1
        tokens = tokens.to(self._device)
        mask = mask.to(self._device)
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        cache = new_cache(model)

        generators = [np.random.default_rng(request.seed) for request in batch]
        outputs: list[list[int]] = [[] for _ in batch]
        logprobs: list[list[float]] = [[] for _ in batch]
        captured: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in batch]
        stops = self._target.stop_token_ids
        active = list(range(len(batch)))
        while active:
            raise_if_stopped()
            options = {"past_key_values": cache, "logits_to_keep": 1, "output_hidden_states": bool(layers)}
            forward = model(tokens, attention_mask=mask, position_ids=positions, **options)
            if layers:
                aux = _join_aux(forward, layers).cpu()
                final = forward.hidden_states[-1][:, -1:].to("cpu", copy=True)
                for row, i in enumerate(active):  # The cut takes the padding off the prompt's rows.
                    captured[i].append((aux[row, -len(batch[i].prompt_ids) :], final[row]))
            logits = forward.logits[:, -1]
            del forward
            scores = logits.float().log_softmax(-1)  # [active, vocabulary]
            if scores.isnan().any():
                raise EngineError(f"{self._target.model} gave logits that are not numbers; its weights may be damaged")
            uniform = torch.tensor([generators[i].random() for i in active], dtype=torch.float64, device=self._device)
            tokens = choose_tokens(logits, sampling, uniform)[:, None]
            for i, token, logprob in zip(active, tokens.tolist(), scores.gather(-1, tokens).tolist(), strict=True):
                outputs[i] += token
                logprobs[i] += logprob

            going = [
                row
                for row, i in enumerate(active)
                if outputs[i][-1] not in stops and len(outputs[i]) < batch[i].max_new_tokens
            ]
            if len(going) < len(active):
                rows = torch.tensor(going, dtype=torch.long, device=self._device)
                cache.reorder_cache(rows)
                tokens = tokens[rows]
                mask = mask[rows]
                positions = positions[rows]
                active = [active[row] for row in going]
            mask = torch.cat([mask, torch.ones_like(tokens)], dim=-1)
            positions = positions[:, -1:] + 1

        return [
            Completion(
                request.sample_id,
                output,
                "stop" if output[-1] in stops else "length",
                output_logprobs,
                states=_joined(request, output, rows) if layers else None,
            )
            for request, output, output_logprobs, rows in zip(batch, outputs, logprobs, captured, strict=True)
        ]

    def _states(self, model: Any, batch: list[ExtractionRequest], layers: Sequence[int]) -> list[SampleStates]:
        sequences = [torch.tensor(request.token_ids, dtype=torch.long) for request in batch]
        # Padded on the right, where causal attention hides the padding without a mask.
        tokens = torch.nn.utils.rnn.pad_sequence([ids[:-1] for ids in sequences], batch_first=True)
        output = model(tokens.to(self._device), output_hidden_states=True, use_cache=False, logits_to_keep=1)
        aux = _join_aux(output, layers).cpu()
        final = output.hidden_states[-1].cpu()
        return [
            SampleStates(
                sample_id=request.sample_id,
                prompt_length=request.prompt_length,
                token_ids=ids,
                aux=aux[row, : len(ids) - 1],
                final=final[row, request.prompt_length - 1 : len(ids) - 1],
            )
            for row, (request, ids) in enumerate(zip(batch, sequences, strict=True))
        ]


class CachedSequence:
    """Holds one request's KV cache. It meets the drafters' `Verifier` protocol."""

    def __init__(self, engine: TransformersEngine, layers: Sequence[int]) -> None:
        self._engine = engine
        self._layers = layers
        self._cache: Any = None
        self._earlier = self._length = 0
        self._undo: tuple[Any, Sequence[int]] | None = None
        """For a cache that can't be cut: its copy from before the last tokens, and those tokens."""

    def append(
        self, tokens: Sequence[int], predictions: int, parents: Sequence[int] | None = None
    ) -> tuple[list[int], torch.Tensor]:
        logits, aux = self.logits(tokens, predictions, parents)
        return logits.argmax(-1).tolist(), aux

    def logits(
        self, tokens: Sequence[int], predictions: int, parents: Sequence[int] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self._engine._running() as model:
            self._cache = new_cache(model) if self._cache is None else self._cache
            self._earlier = self._length
            self._length = self._length + len(tokens)
            inputs = {"position_ids": torch.arange(self._earlier, self._length, device=model.device)[None]}
            is_tree = parents is not None and list(parents) != list(range(-1, len(tokens) - 1))
            if not has_plain_attention(model):
                if is_tree:
                    raise EngineError(f"transformers can verify only chains with {model.config.model_type}'s attention")
                self._undo = deepcopy(self._cache), tokens
            elif parents:
                inputs = tree_inputs(model, parents, self._earlier)
            output = model(
                torch.tensor([tokens], device=model.device),
                past_key_values=self._cache,
                output_hidden_states=True,
                logits_to_keep=predictions,
                **inputs,
            )
        return output.logits[0], _join_aux(output, self._layers)[0]

    def keep(self, indices: Sequence[int]) -> None:
        kept = [self._earlier + index for index in indices]
        end = self._earlier + len(indices)
        if self._undo is None:
            for layer in self._cache.layers:
                for held in (layer.keys, layer.values):  # [1, heads, tokens, head_dim]
                    held[:, :, self._earlier : end] = held[:, :, kept]
                layer.keys = layer.keys[:, :, :end]
                layer.values = layer.values[:, :, :end]
        elif end < self._length:
            (self._cache, tokens) = self._undo
            self._length = self._earlier
            self.logits([tokens[index] for index in indices], 1)
        self._length = end


def _joined(
    request: GenerationRequest, output: list[int], rows: list[tuple[torch.Tensor, torch.Tensor]]
) -> SampleStates:
    aux, final = (torch.cat(parts) for parts in zip(*rows, strict=True))
    token_ids = torch.tensor([*request.prompt_ids.tolist(), *output])
    return SampleStates(request.sample_id, len(request.prompt_ids), token_ids, aux, final)


def _join_aux(output: Any, layers: Sequence[int]) -> torch.Tensor:
    """[batch, tokens, len(layers) * hidden]"""
    if not layers:
        empty: torch.Tensor = output.hidden_states[0][..., :0]
        return empty
    return torch.cat([output.hidden_states[layer] for layer in layers], dim=-1)
