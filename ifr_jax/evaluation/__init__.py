"""Batching, running, storing and reporting episodes."""
