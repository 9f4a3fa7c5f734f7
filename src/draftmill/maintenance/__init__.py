"""Auditing a store, and freeing its space."""
