"""One page that shows a run's evidence, and the same for the Prefect UI. See docs/reference/integrity.md."""
