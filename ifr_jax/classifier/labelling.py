"""Labels a stream of images of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.special

from ifr_jax.classifier.model import Model
from ifr_jax.errors import InputError
from ifr_jax.features.originals import Source
from ifr_jax.runtime.threads import chunks, num_readers, pipeline

Outcome = tuple[str, np.ndarray | InputError]


def label_stream(model: Model, sources: Iterable[Source]) -> Iterator[Outcome]:
    """Yields each image's name in order, with its probabilities [K] or the reason why it has none."""

    def load(source: Source) -> np.ndarray | InputError:
        try:
            return model.pixels(source)
        except InputError as error:
            return error

    def classify(batch: list[Source]) -> list[Outcome]:
        loaded = list(readers.map(load, batch))
        readable = [place for place, image in enumerate(loaded) if not isinstance(image, InputError)]
        if readable:
            logits = model.logits([loaded[place] for place in readable])
            for place, probabilities in zip(readable, scipy.special.softmax(logits, axis=1), strict=True):
                loaded[place] = probabilities
        return [(source.name, outcome) for source, outcome in zip(batch, loaded, strict=True)]

    with ThreadPoolExecutor(num_readers()) as readers:
        for outcomes in pipeline(classify, chunks(sources, model.embedder.batch_size)):
            yield from outcomes
