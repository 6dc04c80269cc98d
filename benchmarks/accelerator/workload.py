"""The backbones, images and episodes that rows share. Each is made when it is first needed."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np
from PIL import Image

from benchmarks.accelerator.sizes import EpisodeShape, Size
from benchmarks.synthetic import synthetic_backbone, write_dataset
from benchmarks.watching import Compilations
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features, Readout
from ifr_jax.core.support import Support
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.precision import PRECISION

HEAD_BACKBONE = "resnet18"
"""What a method runs on, unless `backbone_for` says otherwise."""

_VARIANTS = {"ifr_dense": ("ifr", {"attention": "dense"})}

Maker = TypeVar("Maker", bound=Callable[..., Any])


def registered_name(subject: str) -> str:
    """Returns the name of the method that a row runs, which is that of its PyTorch counterpart too."""
    return _VARIANTS[subject][0] if subject in _VARIANTS else subject


def backbone_for(subject: str) -> str:
    """Returns the name of the backbone that a row's method runs on."""
    return "vit" if subject == "dipa" else HEAD_BACKBONE


def method_for(subject: str, num_steps: int | None) -> Method:
    """Returns a row's method, with at most `num_steps` if that is given."""
    name, settings = _VARIANTS.get(subject, (subject, {}))
    method = METHODS[name](**settings)
    return method if num_steps is None else method.stopped_after(num_steps) or method


def once(make: Maker) -> Maker:
    """Keeps a function's results. Of threads that ask with the same arguments, one computes and the others wait."""
    cached, locks = functools.cache(make), dict[tuple[Any, ...], threading.Lock]()

    @functools.wraps(make)
    def get(*arguments: Any) -> Any:
        with locks.setdefault(arguments, threading.Lock()):
            return cached(*arguments)

    return cast(Maker, get)


class Workload:
    """One worker's materials, at one size."""

    def __init__(self, size: Size, scratch: Path) -> None:
        self.size, self.scratch, self.compilations = size, scratch, Compilations()
        self.compile_seconds: dict[tuple[str, str], float] = {}

    @once
    def photographs(self) -> Path:
        """Returns a folder of classes, with just enough images for a timed episode."""
        folder, (ways, shots, queries) = self.scratch / "photographs", self.size.episode
        write_dataset(folder, ways, shots + queries, self.size.photograph)
        return folder

    def files(self) -> list[Path]:
        """Returns the photographs, class by class."""
        return sorted(self.photographs().glob("*/*.jpg"))

    @once
    def backbone(self, name: str) -> Backbone:
        architecture, image_size = self.size.networks[name]
        return synthetic_backbone(architecture, Preprocessing(image_size))

    @once
    def pixels(self, name: str) -> np.ndarray:
        """Returns the photographs as bytes [N, size, size, 3], resized for a backbone."""
        resize = self.backbone(name).preprocessing.resize_compactly
        return np.stack([resize(Image.open(file)) for file in self.files()])

    @once
    def embedder(self, name: str, precision: str) -> Embedder:
        """Returns an embedder that has run once, and notes what it took to compile in `compile_seconds`."""
        embedder, pixels = Embedder(self.backbone(name), precision), self.pixels(name)
        with self.compilations.during(on_any_thread=False) as durations:
            embedder([pixels[0]], (POOLED,))
        self.compile_seconds[name, precision] = sum(durations)
        return embedder

    def episode(self, method: Method, shape: EpisodeShape) -> tuple[Support, Features]:
        """Returns a support and queries, in NumPy and in the method's form. An image's view is its mirror image."""
        readout = method.needs.representation
        features, query = self._features(readout, shape)
        views = self._views(readout, shape) if method.needs.num_views else None
        labels = np.repeat(np.arange(shape.ways), shape.shots)
        return Support(features, labels, shape.ways, views), query

    @once
    def _features(self, readout: Readout, shape: EpisodeShape) -> tuple[Features, Features]:
        support, query = self._split(shape)
        return self._embed(support, readout), self._embed(query, readout)

    @once
    def _views(self, readout: Readout, shape: EpisodeShape) -> Features:
        support, _ = self._split(shape)
        maps = self._embed(support[:, :, ::-1], readout)
        return jax.tree.map(lambda x: x[None], maps)

    def _split(self, shape: EpisodeShape) -> tuple[np.ndarray, np.ndarray]:
        by_class = np.split(self.pixels(HEAD_BACKBONE), self.size.episode.ways)[: shape.ways]
        support = np.concatenate([images[: shape.shots] for images in by_class])
        query = np.concatenate([images[-shape.queries :] for images in by_class])
        return support, query

    def _embed(self, pixels: np.ndarray, readout: Readout) -> Features:
        (features,) = self.embedder(HEAD_BACKBONE, PRECISION)(list(pixels), (readout,))
        return features
