"""Batched embedding and its disk cache."""
