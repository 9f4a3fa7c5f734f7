"""What draftmill knows of vLLM. Checked against vLLM 0.36.0."""
