"""A fitted classifier: a pytree with one pure function from pixels to scores.

A model's answers for any number of images.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Inputs
from ifr_jax.classifier.labels import as_classes
from ifr_jax.classifier.similarity import Familiarity, first_copies
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.outputs import POOLED, Features, Readout
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder, features_of
from ifr_jax.features.store import THUMBNAIL_SIZE, FeatureStore
from ifr_jax.runtime.devices import chunks, num_readers, pipeline
from ifr_jax.runtime.kernels import at_fixed_size, runs_of
from ifr_jax.runtime.precision import callers_precision, full_precision
from ifr_jax.storage.arrays import Tensors, fill_leaves, named_leaves

_QUERIES_AT_ONCE = 16
_FEATURES = "features"


class Gallery(NamedTuple):
    """For each support image, a thumbnail [N, T, T, 3] in bytes, its pooled features [N, C] and its class [N].

    A private classifier has no thumbnails.
    """

    thumbnails: np.ndarray | None
    vectors: np.ndarray
    labels: np.ndarray

    @classmethod
    def empty(cls, num_channels: int) -> "Gallery":
        thumbnails = np.zeros((0, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
        return cls(thumbnails, np.zeros((0, num_channels), np.float32), np.zeros(0, int))


class Scores(NamedTuple):
    """Calibrated logits [Q, K]; and familiarity [Q], which is NaN if the classifier has none."""

    logits: Any
    familiarity: Any


class Model(struct.PyTreeNode):
    """All that prediction needs, and what was learned about the support.

    Attributes:
        method: Specialised for the support.
        names: What the classes' names add to the method's logits, if they were asked for.
        scale: Multiplies the logits, so that their softmax is calibrated.
        support: What the method read of each support image, as `keepable` gives it. It is None if that was the image
            itself, if there are no images, or if the classifier was saved in version 1.
        held_out: The logits [N, K] that each support image got when its fold was left out, before `scale`; NaN for one
            that never was. It is None in version 1.
        copies: For each support image, the first that looks the same. It is None before version 5.
        paths: The support images' paths or other names. They are None in a private classifier, and before version 5.
        labels: Of the classes, in the order of the scores.
        num_support, num_unlabelled: How many images of each kind the method was given, padding included.
        decoding: How the support's files were read, and so how every other must be.
    """

    backbone: Backbone
    method: Method
    state: Fitted
    names: NameScores | None
    scale: float
    gallery: Gallery
    support: Tensors | None
    held_out: np.ndarray | None
    labels: tuple[Any, ...] = struct.field(pytree_node=False)
    num_support: int = struct.field(pytree_node=False)
    num_unlabelled: int = struct.field(pytree_node=False)
    decoding: Decoding = struct.field(pytree_node=False)
    revision: int = struct.field(pytree_node=False)
    copies: np.ndarray | None = None
    paths: tuple[str, ...] | None = struct.field(pytree_node=False, default=None)

    def pixels(self, source: Source) -> Inputs:
        """Reads and resizes an image as the support's were, in the preprocessing's compact type."""
        return self.backbone.preprocessing.resize_compactly(source.decoded_by(self.decoding).load())

    def __call__(self, pixels: Inputs) -> jax.Array:
        """Returns calibrated logits [Q, K] for resized pixels [Q, size, size, 3] from 0 to 1."""
        with callers_precision():
            return self._logits(*features_of(self.backbone, pixels, self.readouts))

    def scores(self, pixels: Inputs) -> Scores:
        """Returns familiarity too. The model itself must be concrete."""
        with jax.ensure_compile_time_eval():
            familiarity = self.familiarity
        with callers_precision():
            features, pooled = features_of(self.backbone, pixels, self.readouts)
            unknown = jnp.full(len(pooled), jnp.nan)
            return Scores(self._logits(features, pooled), unknown if familiarity is None else familiarity(pooled))

    def _logits(self, features: Features, pooled: jax.Array) -> jax.Array:
        logits = self.method.predict(self.state, features)
        return self.scale * (logits if self.names is None else logits + self.names(pooled))

    def logits(self, pixels: Sequence[Inputs]) -> np.ndarray:
        """Returns calibrated logits in NumPy, for any number of images, by the programs that fitting compiled."""
        return self.answer(pixels)[0]

    def answer(
        self, pixels: Sequence[Inputs], pools: bool = False, singly: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the same, and pooled features if it `pools`. `singly` takes one image at a time, with no padding."""
        needs_pooled = pools or self.names is not None  # A method that reads images needs no pass otherwise.
        features, *rest = self.embedder(pixels, self.readouts if needs_pooled else self.readouts[:1], singly=singly)
        pooled = rest[0] if rest else None
        return self.logits_of(features, pooled, 1 if singly else _QUERIES_AT_ONCE), pooled

    def logits_of(self, features: Features, pooled: np.ndarray | None, at_once: int = _QUERIES_AT_ONCE) -> np.ndarray:
        """Returns calibrated logits in NumPy, given the `readouts`."""
        logits = predict_on_host(self.method, self.state, features, at_once)
        if self.names is not None:
            logits += at_fixed_size(functools.partial(_call, self.names), pooled, at_once)
        return self.scale * logits

    def familiarity_of(self, pooled: np.ndarray) -> np.ndarray:
        """Returns the familiarity of any number of pooled vectors, in NumPy."""
        self.check_familiarity()
        return at_fixed_size(functools.partial(_call, self.familiarity), pooled, _QUERIES_AT_ONCE).astype(np.float64)

    def check_familiarity(self) -> None:
        if self.familiarity is None:
            raise InputError("To tell what is familiar, a classifier needs 2 labelled images that differ; add some.")

    def pooled(self, pixels: Inputs) -> np.ndarray:
        """Returns the vector [C] of one resized image, as the gallery has them."""
        (vectors,) = self.embedder([pixels], [POOLED])
        return vectors[0]

    def support_features(self) -> Features:
        """Returns `support` in the form of the method's readout."""
        assert self.support is not None
        shapes = self.embedder.layout(self.method.needs.representation).for_images(len(self.gallery.labels))
        return fill_leaves({_FEATURES: shapes}, self.support)[_FEATURES]

    def first_copies(self) -> np.ndarray:
        """Returns `copies`, which for an older classifier follow from its thumbnails."""
        thumbnails, _, labels = self.gallery
        if self.copies is not None:
            return self.copies
        return first_copies(thumbnails, labels) if thumbnails is not None and len(labels) else labels

    def made_private(self) -> "Model":
        """Returns the model without its thumbnails and paths."""
        return self.replace(gallery=self.gallery._replace(thumbnails=None), copies=self.first_copies(), paths=None)

    @property
    def is_private(self) -> bool:
        return self.gallery.thumbnails is None

    @property
    def readouts(self) -> tuple[Readout, Readout]:
        return self.method.needs.representation, POOLED

    @functools.cached_property
    def familiarity(self) -> Familiarity | None:
        """None without two support images that differ."""
        return Familiarity.fit(self.gallery.vectors, self.first_copies())

    @property
    def classes(self) -> np.ndarray:
        return as_classes(list(self.labels))

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.backbone)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the embedder, whose devices cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def keepable(features: Features) -> Tensors:
    """Returns features as named arrays, which load without tracing the backbone."""
    return named_leaves({_FEATURES: features})


@jax.jit
def _call(scores: NameScores | Familiarity, pooled: jax.Array) -> jax.Array:
    return scores(pooled)


def predict_on_host(method: Method, state: Fitted, features: Features, at_once: int = _QUERIES_AT_ONCE) -> np.ndarray:
    """Returns float64 logits for any number of queries, with one compiled program."""
    with full_precision():
        logits = at_fixed_size(functools.partial(method.predict, state), features, at_once)
    return logits.astype(np.float64)


_FEW = 4  # So many images go through the backbone one by one, since most of a batch would be padding.
_READ_AT_ONCE = 256

Result = TypeVar("Result")


class Answer(NamedTuple):
    """One image's calibrated logits [K], and its pooled features if they were asked for."""

    logits: np.ndarray
    pooled: np.ndarray | None

    @property
    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.logits - self.logits.max())
        return weights / weights.sum()


Reply = tuple[str, Answer | InputError]
"""An image's name, and its answer or the reason why it has none."""


def label_stream(model: Model, sources: Iterable[Source], pools: bool = False) -> Iterator[Reply]:
    """Yields replies in order, in bounded memory. It reads a few batches ahead."""

    def classify(batch: list[Source]) -> list[Reply]:
        loaded = list(readers.map(lambda source: _load(model, source), batch))
        readable = [place for place, image in enumerate(loaded) if not isinstance(image, InputError)]
        if readable:
            answers = _answers(*model.answer([loaded[place] for place in readable], pools))
            for place, answer in zip(readable, answers, strict=True):
                loaded[place] = answer
        return [(source.name, answer) for source, answer in zip(batch, loaded, strict=True)]

    remaining = iter(sources)
    first = list(itertools.islice(remaining, _FEW + 1))
    if len(first) <= _FEW:
        yield from label_each(model, first, pools)
        return
    with ThreadPoolExecutor(num_readers()) as readers:
        for replies in pipeline(classify, chunks(itertools.chain(first, remaining), model.embedder.batch_size)):
            yield from replies


def label_each(model: Model, sources: Iterable[Source], pools: bool = False) -> Iterator[Reply]:
    """Yields each image's reply before it asks for the next image."""
    for source in sources:
        pixels = _load(model, source)
        is_read = not isinstance(pixels, InputError)
        yield source.name, _answers(*model.answer([pixels], pools, singly=True))[0] if is_read else pixels


def label_and_keep(model: Model, sources: Sequence[Source]) -> list[Reply]:
    """Returns replies by way of the feature cache, so that a later fit to these images embeds none of them."""

    def label(store: FeatureStore, readable: np.ndarray) -> list[Reply]:
        answers: dict[int, Answer | InputError] = dict(store.unreadable)
        for some in runs_of(readable, _READ_AT_ONCE) if len(readable) else ():
            features, pooled = (store.read(some, readout) for readout in model.readouts)
            answers |= zip(some.tolist(), _answers(model.logits_of(features, pooled), pooled), strict=True)
        return [(source.name, answers[image]) for image, source in enumerate(sources)]

    return with_features(sources, model.embedder, model.decoding, model.readouts, label)


def with_features(
    sources: Sequence[Source],
    embedder: Embedder,
    decoding: Decoding,
    readouts: Sequence[Readout],
    work: Callable[[FeatureStore, np.ndarray], Result],
) -> Result:
    """Embeds images as a fit would, and does work with the store and the numbers of those that could be read."""

    def source(image: int) -> Source:
        return sources[image].decoded_by(decoding)

    def embed(cache: FeatureCache) -> Result:
        store = FeatureStore("images", source, len(sources), embedder, cache, keeps_thumbnails=True, is_lenient=True)
        everything = np.arange(len(sources))
        store.embed([Request(readout, everything) for readout in readouts])
        return work(store, np.delete(everything, list(store.unreadable)))

    return with_any_cache(embedder.fingerprint, embed)


def _load(model: Model, source: Source) -> Inputs | InputError:
    try:
        return model.pixels(source)
    except InputError as error:
        return error


def _answers(logits: np.ndarray, pooled: np.ndarray | None) -> list[Answer]:
    return list(map(Answer, logits, itertools.repeat(None) if pooled is None else pooled))
