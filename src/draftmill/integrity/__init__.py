"""What can be wrong with a sample, and how to tell. See docs/reference/integrity.md."""
