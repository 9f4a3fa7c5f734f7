"""Prefect flows: the DAG, and the server that records it."""
