"""Thin Prefect tasks over the stages: names, retries and the Cached state."""
