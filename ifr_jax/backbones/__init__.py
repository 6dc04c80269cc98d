"""Frozen Flax backbones, their preprocessing and their weight files."""
