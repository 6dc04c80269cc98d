"""A model's answers for any number of images."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from ifr_jax.backbones.joint_preprocessing import Inputs
from ifr_jax.classifier.model import Model
from ifr_jax.core.readouts import Readout
from ifr_jax.data.images import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, with_any_cache
from ifr_jax.features.columns import Request
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import Source
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.blocks import runs_of
from ifr_jax.runtime.threads import chunks, num_readers, pipeline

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
