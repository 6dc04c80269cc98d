"""Fits a classifier to labelled images, or again to those of an earlier one together with more."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.text import text_vectors
from ifr_jax.classifier import Settings
from ifr_jax.classifier.calibration import assign_folds, calibrating_scale, cross_validate
from ifr_jax.classifier.inputs import Labelled, choose_decoding, labels_without_images, read_labelled, read_unlabelled
from ifr_jax.classifier.labels import captions, checked_names, encode_labels, match_added_labels
from ifr_jax.classifier.predicting import Gallery, Model, named_features
from ifr_jax.classifier.report import Report, report_fit
from ifr_jax.classifier.similarity import first_copies, link_copies
from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.dataset import warn_of_alike
from ifr_jax.data.levels import FULL_RANGE
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.cache import FeatureCache, Request, requests_for, with_any_cache
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import NCC
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.runtime.progress import activity

_MAX_IMAGES = 50_000
_COSINE_SCALE = 100.0  # About what CLIP and SigLIP were trained with.
_PADDING_STEP, _COSTLY_PADDING_STEP = 128, 16  # The second is for methods that read maps or images.
_PADDING_BITS = 3  # Past those steps, each doubling has four sizes, so padding adds at most a quarter.

_log = logging.getLogger(__name__)


def fit_classifier(
    settings: Settings, images: Any, labels: Any, unlabelled: Any, earlier: Model | None = None
) -> tuple[Model, Report]:
    """Fits to images that are given as for `Classifier.fit`, and to the stored features of any earlier model's."""
    check_integer("seed", settings.seed, minimum=0, maximum=2**32 - 1)
    settings = settings._replace(names=checked_names(settings.names))
    if earlier is not None:
        _check_extensible(earlier, has_pool=unlabelled is not None)
    method = _choose_method(settings.method, earlier, has_pool=unlabelled is not None)

    # List the images. The labels are those of the earlier model's images, and then of the new ones.
    if earlier is None:
        labelled = _read_first(images, labels, settings, has_pool=unlabelled is not None)
    else:
        labelled = _read_added(images, labels, earlier)
    classes, numbers = encode_labels(labelled.labels)
    if labelled.layout is None:  # A dataset's reader has warned already.
        warn_of_alike(classes, "the labels")
    pool_images = [] if unlabelled is None else read_unlabelled(unlabelled)
    texts = None if settings.names is False else captions(classes, settings.names)

    # Load the backbone, and embed the classes' names. With no images, that is all there is to learn.
    if earlier is None:
        embedder = Embedder(as_backbone(settings.backbone, settings.image_size, None, settings.pooling))
    else:
        embedder = earlier.embedder
    name_vectors = _embed_names(texts, classes, settings, embedder.backbone, earlier)
    if name_vectors is not None and not labelled.images:
        return model_from_names(name_vectors, classes, embedder.backbone), Report(dict.fromkeys(classes, 0))
    if earlier is not None and not earlier.num_images:
        earlier = None

    # Embed the images, and find those that are copies of others.
    decoding = choose_decoding(labelled.images, embedder.preprocessing, None if earlier is None else earlier.decoding)
    sources = [source.decoded_by(decoding) for source in (*labelled.images, *pool_images)]
    method = method.for_backbone(embedder.backbone)
    method, support, pool, gallery = _embed_images(sources, numbers, method, embedder, settings.seed, earlier)
    copies = _find_copies(gallery, earlier)
    if len(classes) == 1 and not copies.any():
        raise InputError("One class needs 2 images or more that differ, to learn how alike they are; add some.")

    # Fit to all the images, and again without each fold. The held-out logits calibrate the model and assess it.
    folds = assign_folds(numbers, copies, gallery.vectors, settings.seed)
    state, names, held_out = cross_validate(method, support, pool, name_vectors, gallery.vectors, folds, settings.seed)
    if names is not None and not names.weight:
        _log.warning("These images do not bear out the classes' names, so the names are given no weight.")
    scale = calibrating_scale(held_out[folds >= 0], numbers[folds >= 0])

    features = jax.tree.map(lambda padded: padded[: len(numbers)], support.features)
    model = Model(
        backbone=embedder.backbone,
        method=method,
        revision=method.revision,
        state=state,
        names=names,
        scale=scale,
        labels=classes,
        decoding=decoding,
        gallery=gallery._replace(thumbnails=None) if earlier is not None and earlier.is_private else gallery,
        support=None if method.needs.representation == IMAGES else named_features(features),
        held_out=held_out.astype(np.float32),
        copies=copies,
        paths=(*_earlier_paths(earlier), *(image.name for image in labelled.images)),
        num_support=len(support.mask),
        num_unlabelled=0 if pool is None else len(pool.mask),
    )
    return model, report_fit(model, labelled.layout if earlier is None else None)


def model_from_names(vectors: np.ndarray, classes: tuple[Any, ...], backbone: Backbone) -> Model:
    """Returns a model that has seen no image: each name's text vector [K, E] stands for its class's mean."""
    method = NCC()
    return Model(
        backbone=backbone,
        method=method,
        revision=method.revision,
        state=method.fit(Support(vectors, np.arange(len(classes)), len(classes))),
        scale=_COSINE_SCALE / LOGIT_SCALE,
        labels=classes,
        decoding=FULL_RANGE,
        gallery=Gallery.empty(vectors.shape[1]),
        num_support=len(classes),
    )


def _check_extensible(model: Model, has_pool: bool) -> None:
    """Refuses to add to a model that has not kept all that one fit to everything would read."""
    needs = model.method.needs
    remedy = "It still predicts. To extend it, fit again to the old and the new images together."
    if needs.representation == IMAGES or needs.num_views:
        raise InputError(
            f"Method {kind_of(model.method)} needs the old images themselves, which are not kept. {remedy}"
        )
    if model.support is None and model.num_images:
        raise InputError(f"This classifier did not keep its images' features. {remedy}")
    if model.num_unlabelled and not has_pool:
        raise InputError("This classifier learned from unlabelled images too, which are not kept; give them again.")


def _choose_method(given: str | Method, earlier: Model | None, has_pool: bool) -> Method:
    """Returns the method to fit, in the form that reads unlabelled images if there are any."""
    (method,) = named_methods([given] if isinstance(given, str) else {"given": given}).values()
    if earlier is not None and earlier.num_images:
        # An addition keeps the settings that were fitted, unless the method chooses them on seeing the support.
        method = method if can_specialize(method) else earlier.method
        if earlier.revision != earlier.method.revision:
            message = "This classifier was fitted by revision %d of %s. It is fitted again by revision %d, so its "
            message += "answers may change for the old classes too."
            _log.warning(message, earlier.revision, kind_of(earlier.method), earlier.method.revision)
    if has_pool:
        method = method.with_pool()
        if not method.needs.unlabelled:
            raise InputError(f"Method {kind_of(method)} reads no unlabelled images; leave them out, or use another.")
    return method


def _read_first(images: Any, labels: Any, settings: Settings, has_pool: bool) -> Labelled:
    """Lists the images of a first fit. If the classes' names count, there may be labels and no images."""
    only_labels = None if settings.names is False else labels_without_images(images, labels)
    if only_labels and has_pool:
        raise InputError("Unlabelled images need some labelled ones; label a few, or leave them out.")
    labelled = Labelled([], only_labels) if only_labels else read_labelled(images, labels, "train", _MAX_IMAGES)
    if not labelled.images and (count := len(set(labelled.labels))) < 2:
        raise InputError(f"A classifier needs images, or the names of 2 classes or more; there are {count}.")
    return labelled


def _read_added(images: Any, labels: Any, earlier: Model) -> Labelled:
    """Lists the images to add. The labels that are returned begin with those of the earlier model's images."""
    added = read_labelled(images, labels, "train", _MAX_IMAGES)
    if not added.images:
        raise InputError("There are no images to add; give some.")
    are_from_files = added.layout is not None
    all_labels = [earlier.labels[number] for number in earlier.gallery.labels]
    all_labels += match_added_labels(added.labels, earlier.labels, are_from_files)
    if lacking := set(earlier.labels) - set(all_labels):
        raise InputError(f"Once one class has an image, every class needs one; add some of {first_few(lacking)}.")
    if len(all_labels) > _MAX_IMAGES:
        raise InputError(f"That would make more than {_MAX_IMAGES:,} labelled images, which is the limit.")
    if are_from_files:
        warn_of_alike(dict.fromkeys(all_labels), "the old and the new labels")
    return added._replace(labels=all_labels)


def _embed_names(
    texts: list[str] | None, classes: tuple[Any, ...], settings: Settings, backbone: Backbone, earlier: Model | None
) -> np.ndarray | None:
    """Returns a text vector for each class [K, E], if names count. An earlier model's serve while no class is new."""
    if earlier is not None and earlier.names is not None and earlier.labels == classes:
        return np.asarray(earlier.names.vectors)
    if texts is None:
        return None
    if earlier is not None and isinstance(settings.backbone, nnx.Module):
        raise InputError("A private classifier does not record the folder that can read a new name; fit it again.")
    return text_vectors(texts, settings.backbone, backbone)


def _embed_images(
    sources: Sequence[Source], numbers: np.ndarray, method: Method, embedder: Embedder, seed: int, earlier: Model | None
) -> tuple[Method, Support, Queries | None, Gallery]:
    """Computes what the method reads of each image, or takes it from the feature cache.

    Args:
        sources: The new labelled images, and then any unlabelled ones.
        numbers: The class of each of the earlier model's images, and then of each new labelled one.

    Returns:
        The method, specialised for this support; the support and any unlabelled pool, both padded; and the gallery,
        which lacks the earlier images' thumbnails if the earlier model is private.
    """
    new_numbers = numbers[0 if earlier is None else earlier.num_images :]
    labelled = np.arange(len(new_numbers))
    # The pool is shuffled, since folders group their images by class.
    unlabelled = len(labelled) + np.random.default_rng(seed).permutation(len(sources) - len(labelled))

    def read_support(store: FeatureStore, needs: Needs) -> Support:
        new = store.read_support(labelled, new_numbers, needs, seed)
        features = new.features
        if earlier is not None:
            features = _concatenate(needs.representation.of(earlier.support_features()), features)
        return Support(features, numbers, int(numbers.max()) + 1, new.views)

    def embed(cache: FeatureCache) -> tuple[Method, Support, Queries | None, Gallery]:
        store = FeatureStore("images", sources.__getitem__, len(sources), embedder, cache, keeps_thumbnails=True)
        specialised = method
        if can_specialize(method):
            store.embed([Request(POOLED, labelled), Request(method.needs.representation, labelled)])
            specialised = method.specialize(read_support(store, Needs(MOMENTS)))
        needs = specialised.needs
        if earlier is not None and needs.representation != earlier.method.needs.representation:
            raise InputError(
                "With these images the method needs more than was kept of the earlier ones; fit to them all."
            )
        store.embed([Request(POOLED, labelled), *requests_for(needs, seed, labelled, unlabelled)])

        pool = None
        if len(unlabelled):
            rows, mask = _pad(len(unlabelled), needs)
            pool = Queries(store.read(unlabelled[rows], needs.representation), mask)
        thumbnails, vectors = store.thumbnails(labelled), store.read(labelled, POOLED)
        if earlier is not None:
            vectors = _concatenate(earlier.gallery.vectors, vectors)
            thumbnails = thumbnails if earlier.is_private else _concatenate(earlier.gallery.thumbnails, thumbnails)
        return specialised, _pad_support(read_support(store, needs), needs), pool, Gallery(thumbnails, vectors, numbers)

    return with_any_cache(embedder.fingerprint, embed)


def _concatenate(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), first, second)


def padded_size(count: int, needs: Needs) -> int:
    """Rounds a number of images up to one of a few sizes, so that one more image seldom compiles anything."""
    least = _COSTLY_PADDING_STEP if needs.representation in (MAPS, IMAGES) else _PADDING_STEP
    step = max(least, 2 ** count.bit_length() >> _PADDING_BITS)
    return -(-count // step) * step


def _pad(count: int, needs: Needs) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows 0 to count - 1, repeated up to the padded size; and a mask that is false for the repeats."""
    places = np.arange(padded_size(count, needs))
    return places % count, places < count


def _pad_support(support: Support, needs: Needs) -> Support:
    rows, mask = _pad(len(support.labels), needs)
    features, labels = jax.tree.map(lambda x: x[rows], (support.features, support.labels))
    views = None if support.views is None else support.views[:, rows]
    return Support(features, labels, support.num_classes, views, mask)


def _find_copies(gallery: Gallery, earlier: Model | None) -> np.ndarray:
    """Returns for each image the number of the first that looks the same."""
    thumbnails, vectors, labels = gallery
    assert thumbnails is not None
    with activity("looking for duplicates"):
        if earlier is None or not earlier.is_private:
            return first_copies(thumbnails, labels)
        return link_copies(earlier.first_copies(), first_copies(thumbnails, labels[earlier.num_images :]), vectors)


def _earlier_paths(earlier: Model | None) -> Sequence[str]:
    """Returns what a report calls each of an earlier model's images."""
    if earlier is None:
        return ()
    return earlier.paths or [f"earlier image {number}" for number in range(earlier.num_images)]
