"""Logs of requests and responses: their envelopes, their streams, and how each call ended."""
