"""Fits a classifier to its table of examples: new images, the rows of an earlier classifier, or both."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.loading import as_backbone, quick_name
from ifr_jax.backbones.text import text_vectors
from ifr_jax.classifier import Settings, places
from ifr_jax.classifier.calibration import assign_folds, calibrating_scale, cross_validate, rounded_up
from ifr_jax.classifier.defects import check_normal, fit_defects
from ifr_jax.classifier.examples import NO_GROUP, Example, Rows, copies_among, identified, merge
from ifr_jax.classifier.inputs import Labelled, choose_decoding, labels_without_images, read_unlabelled
from ifr_jax.classifier.labels import captions, checked_names, encode_labels, match_added_labels, refuse_alike
from ifr_jax.classifier.predicting import Model, named_features
from ifr_jax.classifier.report import Report, report_fit
from ifr_jax.classifier.sittings import Sittings, read_grouped
from ifr_jax.classifier.sorting import unchecked_guesses
from ifr_jax.core.class_names import COSINE_SCALE
from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED, Features, Readout
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.cache import FeatureCache, Request, requests_for, with_any_cache
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder, View, views_of
from ifr_jax.features.signatures import thumbnail_of
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import NCC
from ifr_jax.methods.pyramid_features import STAGES, VIEWS, Stages, first_means
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.runtime.devices import in_threads, num_readers
from ifr_jax.runtime.progress import activity

_MAX_IMAGES = 50_000
_MAX_WITH_VIEWS = 512  # Images and their views together, once padded. Views add little to more images than these.
_LEAST_LEADS = 8  # The held-out images that it takes for logits to count in familiarity.
_PADDING_STEP, _COSTLY_PADDING_STEP = 128, 16  # The second is for methods that read maps or images.

_log = logging.getLogger(__name__)


class _Embedded(NamedTuple):
    """A table of examples in the order in which it is fitted, and all that a method reads of it.

    Attributes:
        method: Specialised for this support.
        support, pool: The labelled and any unlabelled images, both padded.
        vectors: The examples' pooled features.
        repeats: The new images that are in the table under another name.
    """

    examples: tuple[Example, ...]
    classes: tuple[Any, ...]
    method: Method
    support: Support
    pool: Queries | None
    vectors: np.ndarray
    repeats: list[Example]


def fit_classifier(
    settings: Settings, images: Any, labels: Any, unlabelled: Any, earlier: Model | None = None, groups: Any = None
) -> tuple[Model, Report]:
    """Fits to images that are given as for `Classifier.fit`, and to any earlier model's examples."""
    check_integer("seed", settings.seed, minimum=0, maximum=2**32 - 1)
    settings, has_pool = settings._replace(names=checked_names(settings.names)), unlabelled is not None
    method = _choose_method(settings.method, earlier, has_pool)
    if earlier is None:
        return _fit(settings, method, _read_first(images, labels, groups, settings, has_pool), unlabelled, None, {})
    added = _read_added(images, labels, groups, earlier)
    model, report = _fit(settings, method, added, unlabelled, earlier, dict(enumerate(places.located(earlier))))
    if new := [label for label in model.labels if label not in earlier.labels]:
        _log.info("New classes: %s.", first_few(new))
    if gone := [label for label in earlier.labels if label not in model.labels]:
        _log.info("These classes have no image left, and are removed: %s.", first_few(gone))
    return model.following(earlier), report


def fit_again(
    settings: Settings, earlier: Model, kept: Rows, unseen: list[Any], unlabelled: Any
) -> tuple[Model, Report]:
    """Fits to some of a model's examples, which may have new labels, and to classes that have only a name."""
    if not kept:
        raise InputError("That would leave the classifier no image; keep some, or fit a new one.")
    method = _choose_method(settings.method, earlier, has_pool=unlabelled is not None)
    return _fit(settings, method, Labelled([], [], unseen=unseen), unlabelled, earlier, kept)


def fit_changed(
    settings: Settings, earlier: Model | None, kept: Rows, added: Labelled, embedder: Embedder, decoding: Decoding
) -> tuple[Model, Report]:
    """Fits to some of any model's examples and to new ones, for a caller that has already embedded those."""
    method = _choose_method(settings.method, earlier, has_pool=False)
    model, report = _fit(settings, method, added, None, earlier, kept, embedder, decoding)
    return (model if earlier is None else model.following(earlier)).using(embedder), report


def why_not_fitted_again(model: Model, has_pool: bool) -> str | None:
    """Says what a model has not kept that one fit to its examples would read, if anything."""
    needs = model.method.needs
    remedy = "It still predicts. To change it, fit again to all the images that it should have."
    if needs.representation == IMAGES or needs.num_views:
        return f"Method {kind_of(model.method)} needs the old images themselves, which are not kept. {remedy}"
    if model.support is None and model.num_images:
        return f"This classifier did not keep its images' features. {remedy}"
    if model.num_unlabelled and not has_pool:
        return "This classifier learned from unlabelled images too, which are not kept; give them again."
    return None


def _fit(
    settings: Settings,
    method: Method,
    added: Labelled,
    unlabelled: Any,
    earlier: Model | None,
    kept: Rows,
    embedder: Embedder | None = None,
    decoding: Decoding | None = None,
) -> tuple[Model, Report]:
    """Fits to new images, and to the rows that are kept of an earlier model."""
    labels = [*(example.label for example in kept.values()), *added.labels]
    unseen = [] if settings.names is False else match_added_labels(added.unseen, list(dict.fromkeys(labels)), False)
    added, (all_classes, _) = added._replace(unseen=unseen), encode_labels([*labels, *unseen])
    if added.layout is None:  # A dataset's reader has settled its spellings.
        refuse_alike(label for label in added.labels if earlier is None or label not in earlier.labels)
    check_normal(settings, all_classes)
    pool_images = [] if unlabelled is None else read_unlabelled(unlabelled)
    texts = None if settings.names is False else captions(all_classes, _names_among(all_classes, settings, earlier))

    # Load the backbone, and embed the classes' names. With no images, that is all there is to learn.
    name = quick_name(settings.backbone) if method.needs.representation == STAGES else settings.backbone
    embedder = embedder or (None if earlier is None else earlier.embedder)
    embedder = embedder or Embedder(as_backbone(name, settings.image_size, None, settings.pooling))
    name_vectors = _embed_names(texts, all_classes, settings, embedder, earlier)
    if name_vectors is not None and not (added.images or kept):
        if settings.normal is not None:
            raise InputError(f"A normal class cannot be known by its name alone; give images of {settings.normal}.")
        return model_from_names(name_vectors, all_classes, embedder.backbone), Report(dict.fromkeys(all_classes, 0))
    if earlier is not None and not earlier.num_images:
        earlier = None

    if decoding is None:
        decoding = choose_decoding(added.images, embedder.preprocessing, None if earlier is None else earlier.decoding)
    sources = [source.decoded_by(decoding) for source in (*added.images, *pool_images)]
    method = method.for_backbone(embedder.backbone)
    embedded = _embed(sources, added, method, embedder, settings.seed, earlier, kept)
    if name_vectors is not None:
        name_vectors = name_vectors[[all_classes.index(label) for label in embedded.classes]]

    model, testing = _learn(embedded, name_vectors, embedder.backbone, decoding, settings.seed)
    load = functools.partial(places.image_of, model, given={source.name: source for source in added.images})
    model = model.replace(defects=fit_defects(model, settings, load, earlier))
    report = report_fit(model, embedded.repeats, added.layout if earlier is None else None)
    return model, dataclasses.replace(report, **testing)


def _learn(
    embedded: _Embedded, name_vectors: np.ndarray | None, backbone: Backbone, decoding: Decoding, seed: int
) -> tuple[Model, dict[str, Any]]:
    """Fits to all the images, and again without each fold. Returns the model, and what a report says of the folds."""
    examples, classes, method, support, pool, vectors, _ = embedded
    with activity("looking for duplicates"):
        copies = copies_among(examples)
    numbers, is_guess = support.labels[: len(examples)], np.array([example.is_guess for example in examples])
    features = jax.tree.map(lambda padded: padded[: len(examples)], support.features)
    looks = [vectors, *(first_means(features) if isinstance(features, Stages) else ())]
    sittings = Sittings(looks, numbers, copies, [example.group for example in examples])
    clusters = sittings.clusters()
    held_whole = np.where(sittings.held_whole(clusters), clusters, -1)
    folds = assign_folds(numbers, copies, held_whole, vectors, is_guess, seed)

    state, names, held_out = cross_validate(method, support, pool, name_vectors, vectors, folds, seed)
    if names is not None and not names.weight:
        _log.warning("These images do not bear out the classes' names, so the names are given no weight.")
    seen, places_among_seen = np.unique(numbers, return_inverse=True)
    exposure, is_one_sitting = sittings.exposure(folds)
    is_held, scale = folds >= 0, method.prior_scale
    if is_held.any():
        scale = calibrating_scale(held_out[is_held][:, seen], places_among_seen[is_held])
    has_leads = names is None and is_held.sum() >= _LEAST_LEADS

    model = Model(
        backbone=backbone,
        method=method,
        revision=method.revision,
        state=state,
        names=names,
        scale=scale,
        labels=classes,
        decoding=decoding,
        examples=examples,
        vectors=vectors,
        support=None if method.needs.representation == IMAGES else named_features(features),
        held_out=held_out.astype(np.float32),
        copies=copies,
        clusters=clusters,
        lead_worth=float(method.lead_worth * has_leads * (1 - exposure)),
        num_support=len(support.mask),
        num_unlabelled=0 if pool is None else len(pool.mask),
    )
    return model, {"num_folds": int(folds.max()) + 1, "exposure": exposure, "is_one_sitting": is_one_sitting}


def model_from_names(vectors: np.ndarray, classes: tuple[Any, ...], backbone: Backbone) -> Model:
    """Returns a model that has seen no image: each name's text vector [K, E] stands for its class's mean."""
    method = NCC()
    return Model(
        backbone=backbone,
        method=method,
        revision=method.revision,
        state=method.fit(Support(vectors, np.arange(len(classes)), len(classes))),
        scale=COSINE_SCALE / LOGIT_SCALE,
        labels=classes,
        decoding=FULL_RANGE,
        examples=(),
        vectors=vectors[:0],
        copies=np.zeros(0, int),
        held_out=np.zeros((0, len(classes)), np.float32),
        num_support=len(classes),
    )


def _choose_method(given: str | Method, earlier: Model | None, has_pool: bool) -> Method:
    """Returns the method to fit, in the form that reads unlabelled images if there are any."""
    (method,) = named_methods([given] if isinstance(given, str | os.PathLike) else {"given": given}).values()
    if earlier is not None and (reason := why_not_fitted_again(earlier, has_pool)):
        raise InputError(reason)
    if earlier is not None and earlier.num_images:
        # An addition keeps the settings that were fitted, unless the method chooses them on seeing the support.
        method = method if can_specialize(method) else earlier.method
        if earlier.is_outdated:
            message = "This classifier was fitted by revision %d of %s. It is fitted again by revision %d, so its "
            message += "answers may change for the old classes too."
            _log.warning(message, earlier.revision, kind_of(earlier.method), earlier.method.revision)
    if has_pool:
        method = method.with_pool()
        if not method.needs.unlabelled:
            raise InputError(f"Method {kind_of(method)} reads no unlabelled images; leave them out, or use another.")
    return method


def _read_first(images: Any, labels: Any, groups: Any, settings: Settings, has_pool: bool) -> Labelled:
    """Lists the images of a first fit. If the classes' names count, there may be labels and no images."""
    only_labels = None if settings.names is False else labels_without_images(images, labels)
    if only_labels and has_pool:
        raise InputError("Unlabelled images need some labelled ones; label a few, or leave them out.")
    labelled = Labelled([], only_labels) if only_labels else read_grouped(images, labels, groups, _MAX_IMAGES)
    if not labelled.images and (count := len(set(labelled.labels))) < 2:
        raise InputError(f"A classifier needs images, or the names of 2 classes or more; there are {count}.")
    return labelled


def _read_added(images: Any, labels: Any, groups: Any, earlier: Model) -> Labelled:
    """Lists the images to add, with each label spelled as the earlier model's class is."""
    added = read_grouped(images, labels, groups, _MAX_IMAGES)
    if not added.images:
        raise InputError("There are no images to add; give some.")
    labels, unseen = (
        match_added_labels(own, earlier.labels, bool(added.layout)) for own in (added.labels, added.unseen)
    )
    return added._replace(labels=labels, unseen=[*earlier.unseen, *unseen])


def _names_among(classes: tuple[Any, ...], settings: Settings, earlier: Model | None) -> bool | Mapping[Any, str]:
    """Returns the setting `names`, without the words for any class that an earlier model has lost its images of."""
    if earlier is None or not isinstance(settings.names, Mapping):
        return settings.names
    return {label: words for label, words in settings.names.items() if label in classes}


def _embed_names(
    texts: list[str] | None, classes: tuple[Any, ...], settings: Settings, embedder: Embedder, earlier: Model | None
) -> np.ndarray | None:
    """Returns a text vector for each class [K, E], if names count. An earlier model's serve while no class is new."""
    if earlier is not None and earlier.names is not None and set(classes) <= set(earlier.labels):
        return np.asarray(earlier.names.vectors)[[earlier.labels.index(label) for label in classes]]
    if texts is None:
        return None
    source: Any = settings.backbone
    if earlier is not None and isinstance(source, nnx.Module):  # A saved classifier holds no path.
        (source,) = places.recall(embedder, [places.BACKBONE])
        if source is None:
            raise InputError("The folder that can read a new name is not known on this machine; fit again.")
    vectors = text_vectors(texts, source, embedder.backbone)
    with_any_cache(embedder.fingerprint, lambda cache: places.remember(cache, {places.BACKBONE: str(source)}))
    return vectors


def _embed(
    sources: Sequence[Source],
    added: Labelled,
    method: Method,
    embedder: Embedder,
    seed: int,
    earlier: Model | None,
    kept: Rows,
) -> _Embedded:
    """Computes what the method reads of each new image, or takes it from the feature cache.

    `sources` are the added images, and then any unlabelled ones. Rows are numbered from the earlier model's on.
    """
    labelled, first_new = np.arange(len(added.images)), 0 if earlier is None else earlier.num_images
    # The pool is shuffled, since folders group their images by class.
    unlabelled = len(labelled) + np.random.default_rng(seed).permutation(len(sources) - len(labelled))

    def embed(cache: FeatureCache) -> _Embedded:
        store = FeatureStore("images", sources.__getitem__, len(sources), embedder, cache, keeps_signatures=True)

        def read_all(readout: Readout) -> Features:
            parts = [] if earlier is None else [readout.of(earlier.support_features())]
            parts += [store.read(labelled, readout)] if len(labelled) else []
            if method.reads_symmetries and readout == STAGES:
                parts = _with_views(parts, store, labelled, len(rows), has_earlier=earlier is not None)
            return _concatenate(*parts)

        def read_support(needs: Needs) -> Support:
            features = jax.tree.map(lambda x: x[rows], read_all(needs.representation))
            views = [store.read(rows, MAPS, view) for view in views_of(needs, seed)]
            return Support(features, numbers, len(classes), np.stack(views) if views else None)

        first_needs = Needs(method.needs.representation) if can_specialize(method) else method.needs
        store.embed([Request(POOLED, labelled), *requests_for(first_needs, seed, labelled, unlabelled[:0])])
        new = dict(enumerate(_new_examples(store, added), start=first_new))
        vectors = store.read(labelled, POOLED)
        if earlier is not None:
            old = identified(kept, earlier.vectors, [example.digest for example in new.values()], vectors)
            table, vectors = merge(old, new), _concatenate(earlier.vectors, vectors)
        else:
            table = merge({}, new)
        if len(table) > _MAX_IMAGES:
            raise InputError(f"That would make more than {_MAX_IMAGES:,} labelled images, which is the limit.")

        # In order of class and content, so that the fit does not depend on how the table came about.
        classes, numbers = encode_labels([*(example.label for example in table.values()), *added.unseen])
        numbers = numbers[: len(table)]
        order = sorted(zip(numbers.tolist(), (example.digest for example in table.values()), table, strict=True))
        rows, numbers = np.array([row for *_, row in order]), np.sort(numbers)

        specialised = method.specialize(read_support(Needs(MOMENTS))) if can_specialize(method) else method
        needs = specialised.needs
        if earlier is not None and (needs.num_views or needs.representation != earlier.method.needs.representation):
            raise InputError("With these images the method needs more than was kept of them; fit to them all again.")
        store.embed(requests_for(needs, seed, labelled, unlabelled))
        pool = None
        if len(unlabelled):
            pool_rows, mask = _pad(len(unlabelled), needs)
            pool = Queries(store.read(unlabelled[pool_rows], needs.representation), mask)

        examples, support = tuple(table[row] for row in rows), _pad_support(read_support(needs), needs)
        places.remember(cache, {own.digest: own.name for row, own in new.items() if row in table})
        new_digests = {own.digest for row, own in new.items() if row in table}
        repeats = [own for row, own in new.items() if row not in table and own.digest in new_digests]
        return _Embedded(examples, classes, specialised, support, pool, vectors[rows], repeats)

    return with_any_cache(embedder.fingerprint, embed)


def views_for(size: int) -> list[View]:
    """Returns the views of each image that Pyramid learns from, in a support of this size."""
    count = max(0, _MAX_WITH_VIEWS // padded_size(size, Needs(STAGES)) - 1)
    return [View(0, 0, (name,)) for name in VIEWS[:count]]


def _with_views(
    parts: list[Stages], store: FeatureStore, new: np.ndarray, size: int, has_earlier: bool
) -> list[Stages]:
    """Gives an earlier model's groups and the new images' the views that a support of this size has.

    Earlier images cannot be read again, so there are no more views than were kept of them.
    """
    views = views_for(size)[: len(parts[0].views) if has_earlier else None]
    parts = [part.replace(views=part.views[: len(views)]) for part in parts]
    if len(new) and views:
        store.embed([Request(STAGES, new, view) for view in views])
        parts[-1] = parts[-1].replace(views=tuple(store.read(new, STAGES, view).groups for view in views))
    return parts


def _new_examples(store: FeatureStore, added: Labelled) -> list[Example]:
    """Returns a row for each embedded image. One that is no local file could not be read again, so has a thumbnail."""
    signatures, are_guesses = store.signatures(np.arange(len(added.images))), unchecked_guesses(added)

    def example(image: int) -> Example:
        name = added.images[image].name
        thumbnail = None if os.path.isfile(name) else thumbnail_of(store.pixels(image)).tobytes()
        group = added.groups[image] if added.groups else NO_GROUP
        return Example(added.labels[image], *signatures[image], are_guesses[image], name, thumbnail, group)

    return list(in_threads(example, range(len(signatures)), num_readers()))


def _concatenate(*trees: Any) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def padded_size(count: int, needs: Needs) -> int:
    """Rounds a number of images up to one of a few sizes, so that one more image seldom compiles anything."""
    return rounded_up(count, _COSTLY_PADDING_STEP if needs.representation in (MAPS, IMAGES) else _PADDING_STEP)


def _pad(count: int, needs: Needs) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows 0 to count - 1, repeated up to the padded size; and a mask that is false for the repeats."""
    places = np.arange(padded_size(count, needs))
    return places % count, places < count


def _pad_support(support: Support, needs: Needs) -> Support:
    rows, mask = _pad(len(support.labels), needs)
    features, labels = jax.tree.map(lambda x: x[rows], (support.features, support.labels))
    views = None if support.views is None else support.views[:, rows]
    return Support(features, labels, support.num_classes, views, mask)
