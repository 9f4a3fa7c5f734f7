"""Samples on their way to training: their tables, shards, splits, verdicts and states."""
