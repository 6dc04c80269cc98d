"""A fitted classifier's `Model`, and its answers for any number of images."""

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
from PIL import Image

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Inputs
from ifr_jax.classifier.defects import Defects
from ifr_jax.classifier.examples import Example
from ifr_jax.classifier.similarity import Familiarity, lead_of
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.outputs import IMAGES, MAPS, POOLED, Features, Readout
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder, features_of
from ifr_jax.features.signatures import Signature
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods.pyramid_features import Stages
from ifr_jax.runtime.devices import chunks, num_readers, pipeline
from ifr_jax.runtime.kernels import at_fixed_size, runs_of
from ifr_jax.runtime.precision import callers_precision, full_precision
from ifr_jax.storage.arrays import Tensors, fill_leaves, named_leaves

_QUERIES_AT_ONCE, _READ_AT_ONCE = 16, 256
_FEW = 4  # So many images go through the backbone one by one, since most of a batch would be padding.

Result = TypeVar("Result")


class ModelOutputs(NamedTuple):
    """What an exported graph gives, under these names.

    Probabilities [Q, K], and familiarity [Q] or NaN. With a normal class, also anomalies [Q] and their maps [Q, H, W].
    """

    probabilities: Any
    familiarity: Any
    anomaly: Any = None
    anomaly_map: Any = None


class Answer(NamedTuple):
    """One image's calibrated logits [K], and its pooled features [C], familiarity and signature if they were found.

    With a normal class it has an anomaly, which flags the image if it is above 1, and each patch's own [H, W].
    """

    logits: np.ndarray
    pooled: np.ndarray | None
    familiarity: float | None = None
    signature: Signature | None = None
    anomaly: float | None = None
    anomaly_map: np.ndarray | None = None


Reply = tuple[str, Answer | InputError]
"""An image's name, and its answer or the reason why it has none."""


class Model(struct.PyTreeNode):
    """All that prediction needs, and what is kept of the N labelled images. It is a pytree, and calling it is pure.

    Attributes:
        method: Specialised for these images.
        revision: That of the method when it made `state`.
        scale: Multiplies the logits, so that their softmax is calibrated.
        labels: Of the classes, in the order of the logits.
        decoding: How the labelled images' files were read, and so how every other must be.
        examples, vectors: The table of labelled images, and their pooled features [N, C].
        num_support, num_unlabelled: How many images of each kind the method was given, padding included.
        names: What the classes' names add to the method's logits, if they count.
        support: What the method read of each image, as `named_features` gives it. Without it, none can be added.
        held_out: The logits [N, K] that each image got when its fold was left out, before `scale`; or NaN.
        copies: For each image, the first that looks the same.
        clusters: For each, a number that it shares with those that are held out with it. Without them, `copies` are.
        lead_worth: How much the logits count in `familiarity`.
        defects: What looks for them, if a class is normal.
        keeps_images: Whether the user has asked for thumbnails and names to be saved with it.
        dropped: The classes that it had until a person renamed or removed them. This is not saved.
    """

    backbone: Backbone
    method: Method
    revision: int = struct.field(pytree_node=False)
    state: Fitted
    scale: float
    labels: tuple[Any, ...] = struct.field(pytree_node=False)
    decoding: Decoding = struct.field(pytree_node=False)
    examples: tuple[Example, ...] = struct.field(pytree_node=False)
    vectors: np.ndarray
    copies: np.ndarray
    num_support: int = struct.field(pytree_node=False)
    num_unlabelled: int = struct.field(pytree_node=False, default=0)
    names: NameScores | None = None
    support: Tensors | None = None
    held_out: np.ndarray | None = None
    clusters: np.ndarray | None = None
    lead_worth: float = struct.field(pytree_node=False, default=0.0)
    defects: Defects | None = struct.field(pytree_node=False, default=None)
    keeps_images: bool = struct.field(pytree_node=False, default=False)
    dropped: tuple[Any, ...] = struct.field(pytree_node=False, default=())

    @callers_precision()
    def __call__(self, pixels: Inputs) -> jax.Array:
        """Returns calibrated logits [Q, K] for resized pixels [Q, size, size, 3] from 0 to 1."""
        return self._traced_logits(*features_of(self.backbone, pixels, self.readouts))

    def outputs(self, pixels: Inputs, tiled: jax.Array | None = None) -> ModelOutputs:
        """Returns every output for such pixels, and for defects those of whole tiles. Only the pixels may be traced."""
        with jax.ensure_compile_time_eval():
            familiarity_of = self.familiarity
        with callers_precision():
            features, pooled = features_of(self.backbone, pixels, self.readouts)
            logits = self._traced_logits(features, pooled)
            familiarity = jnp.full(len(pooled), jnp.nan) if familiarity_of is None else familiarity_of(pooled, logits)
            anomaly = maps = None
            if self.defects is not None and tiled is not None:
                maps = jax.vmap(self.defects.traced_map)(tiled)
                anomaly, logits = jax.vmap(self.defects.judge)(maps, logits)
        return ModelOutputs(jax.nn.softmax(logits).astype(np.float32), familiarity.astype(np.float32), anomaly, maps)

    def _traced_logits(self, features: Features, pooled: jax.Array) -> jax.Array:
        logits = self.method.predict(self.state, features)
        return self.calibrated(logits if self.names is None else logits + self.names(pooled), pooled)

    def calibrated(self, logits: Any, pooled: Any) -> Any:
        """Scales logits [Q, K] that include the names' scores, and fills in any classes that have only a name."""
        if self.names is None or not self.unseen:
            return self.scale * logits
        unseen = np.array([label in self.unseen for label in self.labels], np.float32)
        filled = self.names.with_unseen(self.scale * logits, pooled, unseen)
        return np.asarray(filled, logits.dtype) if isinstance(logits, np.ndarray) else filled

    def logits(self, pixels: Sequence[Inputs]) -> np.ndarray:
        """Returns calibrated logits in NumPy, for any number of resized images."""
        return np.array([answer.logits for answer in self.answer(pixels)])

    def answer(self, pixels: Sequence[Inputs], with_pooled: bool = False, singly: bool = False) -> list[Answer]:
        """Answers resized images, by the programs that fitting compiled; or `singly`, one at a time with no padding."""
        with_pooled |= self.names is not None  # Otherwise a method that reads images needs no pass for it.
        features, *rest = self.embedder(pixels, self.readouts if with_pooled else self.readouts[:1], singly=singly)
        return self.answer_features(features, rest[0] if rest else None, 1 if singly else _QUERIES_AT_ONCE)

    def answer_features(self, features: Features, pooled: Any, at_once: int = _QUERIES_AT_ONCE) -> list[Answer]:
        """Answers images of which the `readouts` are given."""
        logits = predict_on_host(self.method, self.state, features, at_once)
        if self.names is not None:
            logits += at_fixed_size(functools.partial(_apply, self.names), (pooled,), at_once)
        logits = self.calibrated(logits, pooled)
        if pooled is None or self.familiarity is None:
            return list(map(Answer, logits, itertools.repeat(None) if pooled is None else pooled))
        padded, factor = self._padded_familiarity
        familiarity = factor * at_fixed_size(functools.partial(_apply, padded), (pooled, logits), at_once)
        return list(map(Answer, logits, pooled, np.minimum(familiarity, 1).tolist()))

    def full_image(self, source: Source) -> Image.Image:
        """Reads an image as the labelled ones were, but never reduces it."""
        return source.decoded_by(self.decoding._replace(min_side=None)).load()

    def inspected(self, answer: Answer, image: Image.Image) -> Answer:
        """Completes the method's answer by looking for defects."""
        assert self.defects is not None
        anomaly_map = self.defects.map_of(image)
        anomaly, logits = self.defects.judge(anomaly_map, answer.logits)
        return answer._replace(logits=np.asarray(logits, float), anomaly=float(anomaly), anomaly_map=anomaly_map)

    def check_defects(self) -> Defects:
        if self.defects is None:
            raise InputError("This classifier has no normal class, so it does not look for defects; fit with --normal.")
        return self.defects

    def check_familiarity(self) -> None:
        if self.familiarity is None:
            raise InputError("To tell what is familiar, a classifier needs 2 labelled images that differ; add some.")

    def support_features(self) -> Features:
        """Returns `support` in the form of the method's readout."""
        assert self.support is not None
        shapes = self.embedder.layout(self.method.needs.representation).for_images(self.num_images)
        if isinstance(shapes, Stages):
            shapes = shapes.replace(views=(shapes.groups,) * (len(self.support) // len(shapes.groups) - 1))
        return fill_leaves({"features": shapes}, self.support)["features"]

    def following(self, earlier: "Model") -> "Model":
        """Returns the model as the successor of one that a person has added to or edited."""
        dropped = tuple(label for label in (*earlier.dropped, *earlier.labels) if label not in self.labels)
        return self.replace(keeps_images=earlier.keeps_images, dropped=dropped)

    def using(self, embedder: Embedder) -> "Model":
        """Gives the model an embedder of its backbone that has been used, and so need not hash or trace that again."""
        vars(self)["embedder"] = embedder
        return self

    @property
    def without_defects(self) -> "Model":
        """The model with its method's answers alone, which are quicker."""
        return self if self.defects is None else self.replace(defects=None).using(self.embedder)

    @property
    def held_out_logits(self) -> np.ndarray:
        """The method's calibrated logits [N, K] for each example when its fold was left out, or NaN."""
        assert self.held_out is not None
        return self.calibrated(self.held_out.astype(float), self.vectors)

    @property
    def is_outdated(self) -> bool:
        """Whether its method has been revised since the fit."""
        return self.revision != self.method.revision

    @property
    def numbers(self) -> np.ndarray:
        """Each example's place in `labels`."""
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places[example.label] for example in self.examples], np.int32)

    @property
    def num_images(self) -> int:
        """N, which is 0 for a classifier that knows only its classes' names."""
        return len(self.examples)

    @property
    def readouts(self) -> tuple[Readout, Readout]:
        """What is read from the backbone's outputs: the method's features, and the pooled ones."""
        return self.method.needs.representation, POOLED

    @functools.cached_property
    def unseen(self) -> list[Any]:
        """The labels of the classes that are known by their names alone."""
        seen = {example.label for example in self.examples}
        return [label for label in self.labels if label not in seen]

    @functools.cached_property
    def familiarity(self) -> Familiarity | None:
        """None without two labelled images that differ."""
        leads = np.zeros(0) if self.held_out is None else self.scale * lead_of(self.held_out)
        return Familiarity.fit(self.vectors, self.held_together, leads, self.lead_worth)

    @functools.cached_property
    def _padded_familiarity(self) -> tuple[Familiarity, float]:
        assert self.familiarity is not None
        return self.familiarity.padded()

    @property
    def held_together(self) -> np.ndarray:
        """Each example's cluster; or its first copy, if there are not two clusters to compare."""
        return self.copies if self.clusters is None or len(set(self.clusters)) < 2 else self.clusters

    @functools.cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.backbone)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the embedder, whose devices cannot be copied or pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns probabilities along the last axis, on the host. Importing SciPy's would delay `ifr predict`."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def named_features(features: Features) -> Tensors:
    """Flattens features to named arrays, which can be stored and loaded without tracing the backbone."""
    return named_leaves({"features": features})


def predict_on_host(method: Method, state: Fitted, features: Features, at_once: int = _QUERIES_AT_ONCE) -> np.ndarray:
    """Returns float64 logits for any number of queries, with one compiled program."""
    with full_precision():
        logits = at_fixed_size(functools.partial(method.predict, state), features, at_once)
    return logits.astype(np.float64)


@jax.jit
def _apply(scores: NameScores | Familiarity, inputs: tuple[jax.Array, ...]) -> jax.Array:
    return scores(*inputs)


def answer_all(model: Model, sources: Iterable[Source], with_pooled: bool = False) -> Iterator[Answer]:
    """Yields each image's answer in order, and raises at the first that cannot be read.

    All but a few images go by way of the feature cache, so that asking again, or fitting to them, embeds none.
    """
    for some in chunks(sources, _READ_AT_ONCE):
        is_cached = len(some) > _FEW and model.readouts[0] not in (IMAGES, MAPS)
        yield from _or_raise(label_and_cache(model, some) if is_cached else label_stream(model, some, with_pooled))


def answers_by_cache(model: Model, sources: Sequence[Source]) -> list[Answer]:
    """Returns the same by way of the feature cache, with each image's pooled features and signature."""
    return list(_or_raise(label_and_cache(model, sources)))


def _or_raise(replies: Iterable[Reply]) -> Iterator[Answer]:
    for _, answer in replies:
        if isinstance(answer, InputError):
            raise answer
        yield answer


def label_stream(model: Model, sources: Iterable[Source], with_pooled: bool = False) -> Iterator[Reply]:
    """Yields each image's reply in order, in bounded memory. It reads a few batches ahead."""

    remaining = iter(sources)
    first = list(itertools.islice(remaining, _FEW + 1))
    if len(first) <= _FEW:
        yield from label_each(model, first, with_pooled)
        return
    with ThreadPoolExecutor(num_readers()) as readers:
        label = functools.partial(label_batch, model, with_pooled=with_pooled, each=readers.map)
        for replies in pipeline(label, chunks(itertools.chain(first, remaining), model.embedder.batch_size)):
            yield from replies


def label_each(model: Model, sources: Iterable[Source], with_pooled: bool = False) -> Iterator[Reply]:
    """Yields each image's reply before it asks for the next image."""
    for source in sources:
        yield from label_batch(model, [source], with_pooled, singly=True)


def label_batch(
    model: Model, batch: Sequence[Source], with_pooled: bool = False, singly: bool = False, each: Callable = map
) -> list[Reply]:
    """Returns the replies for a few images. `each` maps their decoding over them."""
    batch = [source._replace(read=functools.cache(source.read)) for source in batch] if model.defects else batch
    loaded = list(each(functools.partial(_load, model), batch))
    pixels = [image for image in loaded if not isinstance(image, InputError)]
    answers = iter(model.answer(pixels, with_pooled, singly) if pixels else ())
    replies = [image if isinstance(image, InputError) else next(answers) for image in loaded]
    return [_reply(model, *pair) for pair in zip(batch, replies, strict=True)]


def _reply(model: Model, source: Source, answer: Answer | InputError) -> Reply:
    """Names an image's answer, once it has been searched for any defects."""
    if model.defects is None or isinstance(answer, InputError):
        return source.name, answer
    try:
        return source.name, model.inspected(answer, model.full_image(source))
    except InputError as error:
        return source.name, error


def _load(model: Model, source: Source) -> Inputs | InputError:
    """Returns an image's pixels, decoded and resized as the labelled ones were; or why it cannot be read."""
    try:
        return model.backbone.preprocessing.resize_compactly(source.decoded_by(model.decoding).load())
    except InputError as error:
        return error


def label_and_cache(model: Model, sources: Sequence[Source]) -> list[Reply]:
    """Returns each image's reply by way of the feature cache, so that a later fit to these images embeds none."""

    def label(store: FeatureStore, readable: np.ndarray) -> list[Reply]:
        answers: dict[int, Answer | InputError] = dict(store.unreadable)
        for images in runs_of(readable, _READ_AT_ONCE) if len(readable) else ():
            features, pooled = (store.read(images, readout) for readout in model.readouts)
            found = zip(images.tolist(), model.answer_features(features, pooled), store.signatures(images), strict=True)
            answers |= {image: answer._replace(signature=signature) for image, answer, signature in found}
        return [_reply(model, source, answers[image]) for image, source in enumerate(sources)]

    return with_features(sources, model.embedder, model.decoding, model.readouts, label)


def with_features(
    sources: Sequence[Source],
    embedder: Embedder,
    decoding: Decoding,
    readouts: Sequence[Readout],
    work: Callable[[FeatureStore, np.ndarray], Result],
) -> Result:
    """Embeds images into the cache as a fit would, and returns `work(the store, the numbers of the readable ones)`."""

    def source(image: int) -> Source:
        return sources[image].decoded_by(decoding)

    def embed(cache: FeatureCache) -> Result:
        store = FeatureStore("images", source, len(sources), embedder, cache, keeps_signatures=True, is_lenient=True)
        everything = np.arange(len(sources))
        store.embed([Request(readout, everything) for readout in readouts])
        return work(store, np.delete(everything, list(store.unreadable)))

    return with_any_cache(embedder.fingerprint, embed)
