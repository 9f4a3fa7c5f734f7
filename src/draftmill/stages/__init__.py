"""One plain function for each stage: settings and artifacts in, an artifact out.

Each asks the store first, and does only what is missing. Each names its `STAGE_VERSION`, which goes up when the same
inputs would give another result.
"""
