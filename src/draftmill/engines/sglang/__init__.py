"""What draftmill knows of SGLang. Checked against SGLang 1.0.1."""
