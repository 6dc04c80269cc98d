"""The readers of datasets: folders, lists, Meta-Dataset's records, TFDS and the demo's digits."""

from ifr_jax.data.sources.dispatch import open_dataset
from ifr_jax.data.sources.locations import is_path, locate, name_sources
from ifr_jax.data.sources.source_options import without_options

__all__ = ["is_path", "locate", "name_sources", "open_dataset", "without_options"]
