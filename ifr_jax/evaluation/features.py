"""A dataset's features as the evaluator reads them: embedded through the cache, or given in a file.

The two classes have the same methods, and know an image by its number in the dataset.
"""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.backbones.joint import shareable_name
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.backbones.text import caption, text_vectors
from ifr_jax.core.method import Method, can_specialize
from ifr_jax.core.outputs import IMAGES, MOMENTS, POOLED, Features, Outputs, Readout, is_maps
from ifr_jax.data.dataset import Dataset, spans
from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.data.sources.feature_files import FeatureFile, is_feature_file, open_feature_file
from ifr_jax.errors import InputError
from ifr_jax.evaluation.config import EvalConfig
from ifr_jax.features.cache import Column, FeatureCache, Request
from ifr_jax.features.decoding import DatasetSources, content_hash, decoding_for
from ifr_jax.features.embedder import Embedder, Layout
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.kernels import at_fixed_size
from ifr_jax.runtime.precision import PRECISION, full_precision
from ifr_jax.storage.formats import describe

_BACKBONE_DEFAULTS = {
    "backbone": DEFAULT_BACKBONE,
    "image_size": None,
    "preprocessing": None,
    "pooling": None,
    "precision": PRECISION,
    "names": False,
}
_READ_AT_ONCE = 128


class ImageFeatures(FeatureStore):
    """The features that a backbone computes from a dataset's images.

    Attributes:
        name_vectors: The text vector [K, E] of each class's name, or None if the run does not read the names.
        saw_imagenet: Whether the backbone was trained on all of ImageNet, or None if that is unknown.
    """

    def __init__(
        self, name: str, dataset: Dataset, decoding: Decoding, embedder: Embedder, cache: FeatureCache
    ) -> None:
        source = DatasetSources(dataset, decoding)
        super().__init__(name, source, dataset.num_images, embedder, cache)
        self.dataset, self.decoding, self.layout = dataset, decoding, embedder.layout
        self.name_vectors: np.ndarray | None = None
        self.saw_imagenet = embedder.backbone.facts.saw_imagenet

    def provide(self, requests: Iterable[Request]) -> None:
        """Embeds what `rows` will be asked for. Every process must call this, each with its own requests."""
        if self.name_vectors is not None:  # Names are compared with the pooled vectors, whatever a method reads.
            requests = (one for request in requests for one in (request, Request(POOLED, request.images)))
        self.embed_together(requests)

    def joined_hashes(self, images: np.ndarray) -> bytes:
        """Returns a hash of each image's content, end to end, after `identify` or `provide`."""
        return self.hashes.contents[images].tobytes()


class GivenFeatures:
    """The features in a file. Readouts take them for a backbone's maps, and vectors for maps of one position."""

    decoding, name_vectors = FULL_RANGE, None

    def __init__(self, file: FeatureFile) -> None:
        self._file, self.dataset, self.saw_imagenet = file, file.dataset, file.notes.saw_imagenet
        self._maps = file.features if is_maps(file.features) else file.features[:, None, None]
        joined = b"".join(content_hash(file.dataset.read(image)) for image in range(file.dataset.num_images))
        self._hashes = np.frombuffer(joined, np.uint8).reshape(file.dataset.num_images, -1)
        self.sha256 = hashlib.sha256(repr(self._maps.shape).encode() + joined).hexdigest()

    def layout(self, readout: Readout) -> Layout:
        return Layout.of(readout, Outputs(_one_row(self._maps)))

    def identify(self, images: np.ndarray) -> None:
        """The whole file was checked and hashed when it was opened."""

    def provide(self, requests: Iterable[Request]) -> None:
        """Every process holds the whole file."""

    def joined_hashes(self, images: np.ndarray) -> bytes:
        return self._hashes[images].tobytes()

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        def read(rows: np.ndarray) -> Features:
            return _read(column.readout, self._maps[rows])

        with full_precision():
            features = at_fixed_size(read, self._file.rows[images], _READ_AT_ONCE)
        return self.layout(column.readout).pack(features)


DatasetFeatures = ImageFeatures | GivenFeatures


def image_features(
    config: EvalConfig,
    datasets: Mapping[str, Dataset],
    embedder: Embedder,
    cache: FeatureCache,
    stored_decodings: Mapping[str, Decoding],
) -> dict[str, ImageFeatures]:
    """Returns each dataset's features. Its images are decoded as for any stored results, or else by measured levels."""
    features = {}
    for name, dataset in datasets.items():
        decoding = stored_decodings[name] if name in stored_decodings else decoding_for(name, dataset)
        features[name] = ImageFeatures(name, dataset, decoding, embedder, cache)
    if config.names:  # For all datasets at once, so that the text tower is loaded once.
        texts = [caption(label) for dataset in datasets.values() for label in dataset.class_sizes]
        vectors = text_vectors(texts, config.backbone, embedder.backbone)
        for name, span in spans({name: len(dataset.class_sizes) for name, dataset in datasets.items()}).items():
            features[name].name_vectors = vectors[span]
    return features


def given_features(config: EvalConfig) -> dict[str, GivenFeatures]:
    """Opens the datasets if they are files of features, and refuses what those cannot serve. Images give {}."""
    given = [name for name, location in config.datasets.items() if is_feature_file(location)]
    if given and (others := [name for name in config.datasets if name not in given]):
        raise InputError(
            f"{given[0]} holds features, and {others[0]} does not; evaluate them apart, or `ifr embed` the images."
        )
    files = {name: open_feature_file(config.datasets[name]) for name in given}
    for name, file in files.items():
        _check_settings(name, config, file.notes.settings)
        for method_name, method in config.methods_on(name).items():
            if lacking := lacking_input(method, file.features):
                raise InputError(
                    f"Method {method_name} needs {lacking}, and {name} holds only features "
                    f"{list(file.features.shape)}; set methods to such as ncc,url,pyramid, or give the images."
                )
    return {name: GivenFeatures(file) for name, file in files.items()}


def _check_settings(name: str, config: EvalConfig, embedded_with: Mapping[str, Any]) -> None:
    """Refuses a split or a setting of the backbone, unless it is the default or the one that `ifr embed` used."""
    if config.split not in ("test", embedded := embedded_with.get("split", config.split)):
        raise InputError(f"{name} was embedded with split={embedded}; for {config.split}, use `ifr embed --split`.")
    for key, default in _BACKBONE_DEFAULTS.items():
        chosen = getattr(config, key)
        allowed: list[Any] = [default, {}, embedded_with.get(key, default)]
        if key == "backbone" and isinstance(chosen, str | os.PathLike):  # The file has no folder in the name.
            chosen, allowed = shareable_name(chosen), list(map(shareable_name, filter(None, allowed)))
        if (describe(chosen) if key == "preprocessing" else chosen) not in allowed:
            own = f", embedded with {key}={embedded_with[key]}" if key in embedded_with else ""
            raise InputError(f"{name} holds features{own}, so {key} cannot apply; leave it out, or give the images.")


def lacking_input(method: Method, features: np.ndarray) -> str | None:
    """Says what the method reads that these vectors or maps cannot give, if anything."""
    readout = method.needs.representation
    if readout == IMAGES or method.needs.num_views:
        return "the images" if readout == IMAGES else "augmented views of the images"
    for one in (readout, MOMENTS) if can_specialize(method) else (readout,):
        if not _can_read(one, features):
            return f"more of a backbone's outputs (its readout is {one.name})"
    return None


def _can_read(readout: Readout, features: np.ndarray) -> bool:
    # A readout takes vectors only if it says how, since one position is no map to attend over.
    read = functools.partial(_read, readout) if is_maps(features) else readout.convert
    if read is None:
        return False
    try:
        jax.eval_shape(read, _one_row(features))
    except (InputError, AttributeError, IndexError, TypeError):  # It reached for stages or images.
        return False
    return True


def _one_row(features: np.ndarray) -> Any:
    return jax.ShapeDtypeStruct((1, *features.shape[1:]), jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _read(readout: Readout, maps: jax.Array) -> Features:
    return readout.read(Outputs(maps))
