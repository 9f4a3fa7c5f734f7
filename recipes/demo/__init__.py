"""The demo's prompts. They are model-written, for this project."""
