"""Drafting from text that has been seen before, with no training."""
