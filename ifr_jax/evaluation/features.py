"""What the evaluator asks of wherever its features come from: images and a backbone, or files.

Features that a backbone computes from a run's images, through the cache.

Features that a run is given in files. No backbone is loaded, and nothing is cached.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.loading import DEFAULT_BACKBONE, as_backbone
from ifr_jax.backbones.saving import describe_network
from ifr_jax.backbones.text import caption, text_vectors
from ifr_jax.core.method import Method, can_specialize
from ifr_jax.core.outputs import IMAGES, MOMENTS, POOLED, Features, Outputs, Readout, is_maps
from ifr_jax.data.dataset import SPLIT_NAMES, Dataset, Numbering, spans
from ifr_jax.data.levels import FULL_RANGE
from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.feature_files import FeatureFile, open_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.config import Lineup
from ifr_jax.evaluation.experiment import FEATURES_HASH, choose_decoding, describe_dataset
from ifr_jax.features.cache import Column, FeatureCache, Request
from ifr_jax.features.decoding import content_hash, source_in
from ifr_jax.features.embedder import Embedder, Layout
from ifr_jax.features.store import FeatureStore, embed_together
from ifr_jax.runtime.devices import Budget
from ifr_jax.runtime.kernels import at_fixed_size
from ifr_jax.runtime.precision import PRECISION, full_precision
from ifr_jax.storage.files import Location


class Supply(Protocol):
    """One dataset's features. Images are known by their numbers."""

    @property
    def num_images(self) -> int: ...

    def layout(self, readout: Readout) -> Layout:
        """Returns how a row holds this readout."""

    def identify(self, images: np.ndarray) -> None:
        """Finds what `hashes` returns, and refuses an image that cannot be used."""

    def hashes(self, images: np.ndarray) -> bytes:
        """Returns a hash of each image's content, end to end, after `identify` or `provide`."""

    def provide(self, requests: Iterable[Request]) -> None:
        """Makes ready what `rows` will be asked for. Every process must call this, each with its own requests."""

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        """Returns the images' packed features."""

    @property
    def name_width(self) -> int:
        """The length of an embedding if the classes' names count, or else 0."""

    def name_rows(self, images: np.ndarray) -> np.ndarray:
        """Returns for each provided image its embedding, and then the vector of its class's name."""


class BackboneChoice(NamedTuple):
    """The arguments of `evaluate` that say how images become features."""

    backbone: Location | nnx.Module
    image_size: int | None
    preprocessing: Mapping[str, Any] | None
    pooling: str | None
    precision: str
    names: bool = False


class Supplied(NamedTuple):
    """A run's features, and what its experiment says of them.

    Attributes:
        supplies: By dataset.
        lineup: The methods, with what they take from any backbone.
        config: The `backbone`, `image_size` and `pooling` of the experiment's config.
        record: The experiment's entries other than its config.
    """

    supplies: Mapping[str, Supply]
    lineup: Lineup
    config: Mapping[str, Any]
    record: Mapping[str, Any]


class Supplier(Protocol):
    """All the datasets of a run, opened."""

    @property
    def datasets(self) -> Mapping[str, Dataset]: ...

    def supply(
        self, stack: contextlib.ExitStack, choice: BackboneChoice, lineup: Lineup, stored: Mapping[str, Any] | None
    ) -> Supplied:
        """Refuses a choice or a method that cannot be served. `stored` is the experiment that is resumed, if any."""


class ImageSupplier:
    """The `Supplier` of datasets of images."""

    def __init__(self, sources: Mapping[str, str], split: str, cache_dir: Path, budget: Budget) -> None:
        self.datasets = {name: open_dataset(location, split, cache_dir) for name, location in sources.items()}
        self._cache_dir, self._budget = cache_dir, budget

    def supply(
        self, stack: contextlib.ExitStack, choice: BackboneChoice, lineup: Lineup, stored: Mapping[str, Any] | None
    ) -> Supplied:
        given, image_size, preprocessing, pooling, precision, reads_names = choice
        if stored is not None:
            pooling = pooling or stored["config"]["pooling"]
        embedder = Embedder(as_backbone(given, image_size, preprocessing, pooling), precision, self._budget)
        backbone = embedder.backbone
        lineup = lineup.for_backbone(backbone)
        cache = stack.enter_context(contextlib.closing(FeatureCache(self._cache_dir, embedder.fingerprint)))

        name_vectors = self._name_vectors(given, backbone) if reads_names else {}

        supplies, described = {}, {}
        for name, dataset in self.datasets.items():
            decoding = choose_decoding(name, dataset, stored, cache)
            source = functools.partial(source_in, dataset, decoding=decoding)
            store = FeatureStore(name, source, dataset.num_images, embedder, cache)
            supplies[name] = _Embedded(store, self._budget, dataset, name_vectors.get(name))
            described[name] = describe_dataset(dataset, decoding, backbone.facts.saw_imagenet)
        config = {
            "backbone": str(given) if isinstance(given, str | os.PathLike) else type(given).__name__,
            "image_size": embedder.preprocessing.image_size,
            "pooling": backbone.facts.pooling,
        }
        record = {
            "weights_sha256": embedder.weights_hash,
            "network": describe_network(backbone),
            "preprocessing": backbone.preprocessing,
            # A backbone with no embedding of its own gives the same results with either pooling.
            "pooled": embedder.output_shapes.pooling,
            "datasets": described,
        }
        return Supplied(supplies, lineup, config, record)

    def _name_vectors(self, given: Any, backbone: Backbone) -> dict[str, np.ndarray]:
        """Returns the vectors of each dataset's class names, from one loading of the text tower."""
        texts = [caption(label) for dataset in self.datasets.values() for label in dataset.class_sizes]
        vectors = text_vectors(texts, given, backbone)
        places = spans({name: len(dataset.class_sizes) for name, dataset in self.datasets.items()})
        return {name: vectors[place] for name, place in places.items()}


class _Embedded:
    """A store as a `Supply`."""

    def __init__(self, store: FeatureStore, budget: Budget, dataset: Dataset, name_vectors: np.ndarray | None) -> None:
        self._store, self._budget, self.num_images = store, budget, store.num_images
        self._name_vectors, self._numbering = name_vectors, Numbering(dataset.class_sizes.values())
        self.name_width = 0 if name_vectors is None else name_vectors.shape[1]

    def layout(self, readout: Readout) -> Layout:
        return self._store.embedder.layout(readout)

    def identify(self, images: np.ndarray) -> None:
        self._store.identify(images)

    def hashes(self, images: np.ndarray) -> bytes:
        return self._store.hashes.joined(images)

    def provide(self, requests: Iterable[Request]) -> None:
        if self.name_width:
            requests = (one for request in requests for one in (request, Request(POOLED, request.images)))
        embed_together(self._store, requests, self._budget.host)

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        return self._store.rows(images, column)

    def name_rows(self, images: np.ndarray) -> np.ndarray:
        if self._name_vectors is None:
            return np.zeros((len(images), 0), np.float32)
        classes = [self._numbering(image)[0] for image in images]
        return np.hstack([self.rows(images, Column(POOLED)), self._name_vectors[classes]])


_NOT_CHOSEN = BackboneChoice(DEFAULT_BACKBONE, None, None, None, PRECISION)
_READ_AT_ONCE = 128


class FileSupplier:
    """The `Supplier` of files of features."""

    def __init__(self, sources: Mapping[str, str], split: str) -> None:
        check_choice("split", split, SPLIT_NAMES)
        self._files = {name: open_feature_file(location) for name, location in sources.items()}
        self.datasets = {name: file.dataset for name, file in self._files.items()}
        for name, file in self._files.items():
            if split not in ("test", embedded := file.notes.settings.get("split", split)):
                raise InputError(f"{name} was embedded with split={embedded}; for {split}, use `ifr embed --split`.")

    def supply(
        self, stack: contextlib.ExitStack, choice: BackboneChoice, lineup: Lineup, stored: Mapping[str, Any] | None
    ) -> Supplied:
        supplies, described = {}, {}
        for name, file in self._files.items():
            _check_unchosen(name, choice, file.notes.settings)
            supplies[name] = _Given(file)
            for method_name, method in lineup.on(name).items():
                if lacking := supplies[name].lacks(method):
                    raise InputError(
                        f"Method {method_name} needs {lacking}, and {name} holds only features "
                        f"{list(file.features.shape)}; set methods to such as ncc,url,pyramid, or give the images."
                    )
            described[name] = describe_dataset(file.dataset, FULL_RANGE, file.notes.saw_imagenet)
            described[name][FEATURES_HASH] = supplies[name].content_hash
        config = {"backbone": "given features", "image_size": None, "pooling": None}
        record = dict.fromkeys(("weights_sha256", "network", "preprocessing", "pooled")) | {"datasets": described}
        return Supplied(supplies, lineup, config, record)


def _check_unchosen(name: str, choice: BackboneChoice, embedded_with: Mapping[str, Any]) -> None:
    """Refuses a setting of the backbone, unless it is the default or the one that `ifr embed` used."""
    for key, chosen, default in zip(choice._fields, choice, _NOT_CHOSEN, strict=True):
        value = os.fspath(chosen) if isinstance(chosen, os.PathLike) else chosen
        if value not in (default, {}, embedded_with.get(key, default)):
            own = f", embedded with {key}={embedded_with[key]}" if key in embedded_with else ""
            raise InputError(f"{name} holds features{own}, so {key} cannot apply; leave it out, or give the images.")


class _Given:
    """A file as a `Supply`. Readouts see its features as a backbone's maps, and vectors as maps of one position."""

    def __init__(self, file: FeatureFile) -> None:
        self._file, self.num_images, self.name_width = file, file.dataset.num_images, 0
        self._maps = file.features if is_maps(file.features) else file.features[:, None, None]
        joined = b"".join(content_hash(file.dataset.read(image)) for image in range(self.num_images))
        self._hashes = np.frombuffer(joined, np.uint8).reshape(self.num_images, -1)
        self.content_hash = hashlib.sha256(repr(self._maps.shape).encode() + joined).hexdigest()

    def lacks(self, method: Method) -> str | None:
        """Says what the method reads that these features cannot give, if anything."""
        readout = method.needs.representation
        if readout == IMAGES or method.needs.num_views:
            return "the images" if readout == IMAGES else "augmented views of the images"
        for one in (readout, MOMENTS) if can_specialize(method) else (readout,):
            if not self._gives(one):
                return f"more of a backbone's outputs (its readout is {one.name})"
        return None

    def layout(self, readout: Readout) -> Layout:
        return Layout.of(readout, Outputs(_one_row(self._maps)))

    def identify(self, images: np.ndarray) -> None:
        """The whole file has been checked."""

    def hashes(self, images: np.ndarray) -> bytes:
        return self._hashes[images].tobytes()

    def provide(self, requests: Iterable[Request]) -> None:
        """Every process holds the whole file."""

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        def read(rows: np.ndarray) -> Features:
            return _read(column.readout, self._maps[rows])

        with full_precision():
            features = at_fixed_size(read, self._file.rows[images], _READ_AT_ONCE)
        return self.layout(column.readout).pack(features)

    def name_rows(self, images: np.ndarray) -> np.ndarray:
        """Given features have no text tower."""
        return np.zeros((len(images), 0), np.float32)

    def _gives(self, readout: Readout) -> bool:
        """A readout takes vectors only if it says how, since one position is no map to attend over."""
        features = self._file.features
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
