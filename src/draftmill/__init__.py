"""Build speculative-decoding drafters for large language models."""

__version__ = "0.1.0"
