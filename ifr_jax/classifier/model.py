"""A fitted classifier: a backbone, a method, what it learned, and a little of the support for explanations."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from ifr_jax.backbones.backbone import Backbone
from ifr_jax.classifier.inputs import Source
from ifr_jax.core.errors import InputError
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.representations import Representation
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.execution import PRECISION, chunks, in_threads, num_readers, num_threads


class Gallery(NamedTuple):
    """For each support image, a thumbnail [N, T, T, 3] in bytes, its pooled features [N, C] and its class [N]."""

    thumbnails: np.ndarray
    vectors: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """All that prediction needs.

    Attributes:
        method: Specialised for the support.
        scale: Multiplies the logits, so that their softmax is calibrated.
    """

    backbone: Backbone
    method: Method
    state: Fitted
    classes: np.ndarray
    scale: float
    gallery: Gallery

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.backbone)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the embedder, whose devices cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def logits(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Returns calibrated logits [Q, K] for resized images."""
        size, logits = self.embedder.batch_size, []
        for batch in chunks(pixels, size):
            filled = [batch[index % len(batch)] for index in range(size)]  # So that there is one shape to compile.
            (features,) = self.embedder(filled, (self.method.needs.representation,))
            with jax.default_matmul_precision(PRECISION):
                logits.append(np.asarray(self.method.predict(self.state, features), np.float64)[: len(batch)])
        return self.scale * np.concatenate(logits)

    def pooled(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the vector [C] of one resized image, as the gallery has them."""
        return self.embedder([pixels], (Representation.POOLED,))[0][0]

    def stream(self, sources: Iterable[Source]) -> Iterator[tuple[str, np.ndarray | InputError]]:
        """Yields each image's name in order, with its probabilities [K] or the reason why it has none."""
        embedder, remaining = self.embedder, iter(sources)

        def load(source: Source) -> np.ndarray | InputError:
            try:
                return embedder.preprocessing.resize(source.load())
            except InputError as error:
                return error

        def classify(batch: list[Source]) -> list[tuple[str, np.ndarray | InputError]]:
            loaded = list(readers.map(load, batch))
            pixels = [image for image in loaded if isinstance(image, np.ndarray)]
            rows = iter(scipy.special.softmax(self.logits(pixels), axis=1) if pixels else ())
            return [
                (s.name, x if isinstance(x, InputError) else next(rows)) for s, x in zip(batch, loaded, strict=True)
            ]

        batches = iter(lambda: list(itertools.islice(remaining, embedder.batch_size)), [])
        with ThreadPoolExecutor(num_readers()) as readers:
            if (first := next(batches, None)) is not None:
                yield from classify(first)  # Alone, or every thread would compile the same programs.
            for results in in_threads(classify, batches, max(2, num_threads())):
                yield from results
