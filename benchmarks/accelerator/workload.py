"""How much work each kind of device is given, and the backbones, images and episodes that rows share."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from PIL import Image

from benchmarks.synthetic import synthetic_backbone, write_dataset, write_records
from benchmarks.timing import Compilations
from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features, Readout
from ifr_jax.core.support import Support
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.precision import PRECISION


class EpisodeShape(NamedTuple):
    """The classes of an episode, and each one's support images and queries."""

    ways: int
    shots: int
    queries: int


@dataclasses.dataclass(frozen=True)
class Size:
    """The work of one run. Within these limits, a row repeats its work for about `seconds`.

    Attributes:
        networks: Each backbone's architecture and image size.
        photograph: The width and height of the JPEGs.
        episode: Of those that are timed.
        max_steps: For methods that are timed with fewer steps than their default.
        seconds: For each figure.
        max_files: The most JPEGs that one figure reads.
        max_episodes: The most in one call of `evaluate`.
        records: The datasets of the small Table 1, the images of each one's 20 classes, and each one's episodes.
    """

    name: str
    networks: Mapping[str, tuple[Architecture, int]]
    photograph: tuple[int, int]
    episode: EpisodeShape
    max_steps: Mapping[str, int]
    seconds: float
    max_files: int
    max_episodes: int
    records: tuple[int, int, int]


ACCELERATOR = Size(
    name="accelerator",
    networks={
        "resnet18": (ResNetArchitecture("imagenet"), 168),
        "url": (ResNetArchitecture("url"), 84),
        "vit": (ViTArchitecture(), 224),
        "swin": (SwinArchitecture(), 224),
    },
    photograph=(500, 375),
    episode=EpisodeShape(ways=5, shots=5, queries=15),
    max_steps={},
    seconds=1.0,
    max_files=16_384,
    max_episodes=600,
    records=(13, 250, 200),
)

# A whole TSA episode takes two cores half a minute.
CPU = dataclasses.replace(
    ACCELERATOR,
    name="cpu",
    max_steps={"tsa": 4, "copa_tsa": 4, "dipa": 1, "finetune": 1, "maml": 1},
    seconds=1.5,
    records=(2, 10, 10),
)

TINY = Size(
    name="tiny",
    networks={
        "resnet18": (ResNetArchitecture("url", width=4), 48),
        "url": (ResNetArchitecture("url", width=4), 32),
        "vit": (ViTArchitecture(width=24, depth=2, num_heads=3, mlp_width=40, patch_size=8, grid_size=4), 32),
        "swin": (SwinArchitecture(), 32),
    },
    photograph=(64, 48),
    episode=EpisodeShape(ways=3, shots=2, queries=4),
    max_steps=dict.fromkeys(("tsa", "copa_tsa", "dipa", "finetune", "maml"), 2),
    seconds=0.05,
    max_files=32,
    max_episodes=4,
    records=(2, 4, 2),
)


def choose_size(is_tiny: bool) -> Size:
    if is_tiny:
        return TINY
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


RECORD_CLASSES = 20
HEAD_BACKBONE = "resnet18"
"""What a method runs on, unless `backbone_for` says otherwise."""

_VARIANTS = {"ifr_dense": ("ifr", {"attention": "dense"})}

Maker = TypeVar("Maker", bound=Callable[..., Any])


def registered_name(subject: str) -> str:
    """Returns the name of the method that a row runs, which is that of its PyTorch counterpart too."""
    return _VARIANTS[subject][0] if subject in _VARIANTS else subject


_HEAD_COLUMNS = 5


def backbone_for(subject: str) -> str:
    """Returns the name of the backbone that a row's method runs on."""
    return "vit" if subject == "dipa" else HEAD_BACKBONE


def method_for(subject: str, num_steps: int | None, backbone: Backbone | None = None) -> Method:
    """Returns a row's method, with at most `num_steps` if that is given, and a start in any arrays for the backbone."""
    name, settings = _VARIANTS.get(subject, (subject, {}))
    method = METHODS[name](**settings)
    if backbone is not None:
        method = method.initialised(jax.random.key(0), backbone.pooled_width(), _HEAD_COLUMNS)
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

    def records(self, folder: Path) -> list[Path]:
        """Writes the datasets of the small Table 1. As in Meta-Dataset, about half have tiny images."""
        write_dataset(folder / "icons", *self.size.episode[:2], (32, 32))
        originals, (count, per_class, _) = (self.files(), sorted(folder.glob("icons/*/*"))), self.size.records
        for number in range(count):
            write_records(folder / f"set{number}", originals[number % 2], RECORD_CLASSES, per_class)
        return [folder / f"set{number}" for number in range(count)]

    @once
    def backbone(self, name: str) -> Backbone:
        architecture, image_size = self.size.networks[name]
        return synthetic_backbone(
            architecture, Preprocessing(image_size, interpolation="aligned" if name == "url" else "bilinear")
        )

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
