"""Engines run the target: they answer prompts and give hidden states."""

from draftmill.engines.protocol import (
    Completion,
    Engine,
    ExtractionRequest,
    GenerationRequest,
    Refusal,
    Sampling,
    TokenIds,
)

__all__ = ["Completion", "Engine", "ExtractionRequest", "GenerationRequest", "Refusal", "Sampling", "TokenIds"]
