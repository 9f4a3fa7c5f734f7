"""One file for each stage, and `graph.py`, which joins them. A `Step` goes in, and an artifact comes out.

Each stage asks the store first, and does only what is missing. Its `STAGE_VERSION` goes up when the same inputs would
give another result.
"""
