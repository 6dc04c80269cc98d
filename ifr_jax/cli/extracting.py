"""`ifr embed`."""

from argparse import Namespace

from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.data.sources.source_options import SourceOptions
from ifr_jax.errors import InputError
from ifr_jax.extraction import write_embeddings
from ifr_jax.runtime.caches import cache_programs


def embed(arguments: Namespace) -> None:
    source = arguments.source + SourceOptions.among(arguments).suffix
    if arguments.no_labels and (source != arguments.source or arguments.split):
        raise InputError("--no-labels reads every image of a folder; leave out --split and the flags for labels.")
    cache_programs()
    shapes = write_embeddings(
        arguments.output,
        [source] if arguments.no_labels else source,
        DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone,
        arguments.image_size,
        arguments.pooling,
        arguments.split or "test",
    )
    print(f"Wrote {arguments.output}: {', '.join(f'{name} {list(shape)}' for name, shape in shapes.items())}.")
