"""The target model: its identity, shape, tokenizer and the two weights that a drafter needs."""

from draftmill.target.description import Shape, Target

__all__ = ["Shape", "Target"]
