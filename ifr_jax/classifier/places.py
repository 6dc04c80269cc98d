"""Where a classifier's images are on this machine. The cache remembers that, so that the classifier need not."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import Inputs
from ifr_jax.classifier.examples import Example
from ifr_jax.classifier.inputs import file_source
from ifr_jax.classifier.predicting import Model
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, with_any_cache
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.signatures import THUMBNAIL_SIZE, Signature, thumbnail_of
from ifr_jax.runtime.devices import in_threads, num_readers

BACKBONE = b"backbone"
"""The key of the backbone's own path. Those of images are their digests."""

_PLACE = "place"


def remember(cache: FeatureCache, paths: Mapping[bytes, str]) -> None:
    """Keeps the path of each local file among these."""
    local = {key: os.path.abspath(path) for key, path in paths.items() if os.path.exists(path)}
    cache.repairing(lambda: cache.write((_PLACE, key, os.fsencode(path)) for key, path in local.items()))


def recall(embedder: Embedder, keys: Sequence[bytes]) -> list[str | None]:
    """Returns the path that was kept for each key, or None. One below the working folder is given from there."""

    def from_here(entry: bytes) -> str:
        path = Path(os.fsdecode(entry))
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    entries = with_any_cache(embedder.fingerprint, lambda cache: cache.repairing(lambda: cache.read(_PLACE, keys)))
    return [None if entry is None else from_here(entry) for entry in entries]


def located(model: Model) -> list[Example]:
    """Returns the examples, each with the path at which this machine last fitted to it, if there is one."""
    paths = recall(model.embedder, [example.digest for example in model.examples])
    return [example._replace(path=path or example.path) for example, path in zip(model.examples, paths, strict=True)]


def with_thumbnail(model: Model, example: Example) -> Example:
    """Returns an example with a thumbnail, if it has one or if its file is still there and unchanged."""
    pixels = None if example.thumbnail or not example.path else _unchanged(model, example, file_source(example.path))
    return example if pixels is None else example._replace(thumbnail=thumbnail_of(pixels).tobytes())


def image_of(model: Model, example: Example, given: Mapping[str, Source]) -> Image.Image | None:
    """Returns an example's whole image, if one of these by name or else its file still holds it."""
    source = example.path and (given.get(example.path) or file_source(example.path))
    return model.full_image(source) if source and _unchanged(model, example, source) is not None else None


def _unchanged(model: Model, example: Example, source: Source) -> Inputs | None:
    """Returns a source's resized pixels, if they are the example's."""
    with contextlib.suppress(InputError):
        pixels = model.backbone.preprocessing.resize_compactly(source.decoded_by(model.decoding).load())
        return pixels if Signature.of(pixels).digest == example.digest else None
    return None


def with_thumbnails(model: Model, rows: Iterable[int]) -> list[Example]:
    """Returns some of the examples, each located and with a thumbnail if it can have one."""
    examples = located(model)
    return list(in_threads(lambda row: with_thumbnail(model, examples[row]), rows, num_readers()))


def some_thumbnails(model: Model, count: int) -> np.ndarray:
    """Returns the thumbnails [N, 64, 64, 3] that can be had of up to `count` examples, spread over the classes."""
    rows = np.linspace(0, model.num_images - 1, min(count, model.num_images)).round().astype(int)
    return np.array([picture for own in with_thumbnails(model, rows) if (picture := picture_of(own))])


def picture_of(example: Example) -> Image.Image | None:
    """Returns an example's thumbnail, if it has one."""
    if example.thumbnail is None:
        return None
    return Image.fromarray(np.frombuffer(example.thumbnail, np.uint8).reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3))
