"""Features that a run is given in files. No backbone is loaded, and nothing is cached."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.core.method import Method, can_specialize
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.readouts import IMAGES, MOMENTS, Readout, is_maps
from ifr_jax.core.shapes import Features
from ifr_jax.data.dataset import SPLIT_NAMES
from ifr_jax.data.images import PLAIN
from ifr_jax.data.sources.feature_files import FeatureFile, open_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.experiment import FEATURES_HASH
from ifr_jax.evaluation.provenance import describe_dataset
from ifr_jax.evaluation.supply import BackboneChoice, Supplied
from ifr_jax.evaluation.variants import Lineup
from ifr_jax.features.columns import Column, Request
from ifr_jax.features.layout import Layout
from ifr_jax.features.originals import content_hash
from ifr_jax.runtime.blocks import at_fixed_size
from ifr_jax.runtime.precision import PRECISION, full_precision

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
            described[name] = describe_dataset(file.dataset, PLAIN, file.notes.saw_imagenet)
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
