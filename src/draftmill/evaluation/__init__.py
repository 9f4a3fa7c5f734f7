"""Measuring a drafter on held-out prompts, and advising what to serve."""
