"""The classifier that users hold."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from flax import nnx
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.names import SHORT_NAMES, WHOLE_FRAME
from ifr_jax.backbones.text_tower import text_vectors
from ifr_jax.classifier import saving
from ifr_jax.classifier.adding import all_labels, check_extensible
from ifr_jax.classifier.class_names import captions, checked_names
from ifr_jax.classifier.explaining import draw_explanation
from ifr_jax.classifier.fitting import fit_model
from ifr_jax.classifier.gathering import Task
from ifr_jax.classifier.inputs import MAX_UNLABELLED, Labelled, at_most, queries, read_labelled, sources
from ifr_jax.classifier.labelling import Answer, label_stream
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.names_only import labels_without_images, model_from_names
from ifr_jax.classifier.pickles import alias_moved_classes
from ifr_jax.classifier.suggestions import suggest_images
from ifr_jax.classifier.targets import class_numbers, encode_labels
from ifr_jax.core.method import Method, can_specialize
from ifr_jax.data.labels import warn_of_alike
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import Source
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.storage.paths import Location, local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEVER_PATHS = ("accurate", "fast")  # Elsewhere a local path takes precedence over a name.
_MAX_IMAGES = 50_000

_log = logging.getLogger(__name__)

alias_moved_classes()  # Unpickling a classifier imports this module before any other.


class Classifier(ClassifierMixin, BaseEstimator):
    """Labels images, after seeing a few of each class. It follows scikit-learn's conventions.

    Images are a folder; or a sequence or an iterator of paths, PIL images and arrays. An iterator may reuse one object,
    as a camera's buffer does. An array is [H, W] or [H, W, 1, 3 or 4] in RGB order, and holds booleans, integers to
    255, `uint16`, or floats from 0 to 1. One array [N, H, W] is N grey images, unless W is 1, 3 or 4.

    Labels are any hashable values, and come back as given. Missing ones are refused, and so are fractions that mostly
    occur once, as in a regression. Bad input, an unreadable image included, raises `ValueError`.

    Args:
        method: A method's name, or an instance with your own hyperparameters.
        backbone: "fast" (ResNet-18), "accurate" (DINOv2-small), "best" (SigLIP), anything else that `load_backbone`
            takes, or a loaded backbone.
        image_size: Replaces that of a backbone given by name.
        pooling: What a method that pools reads: the backbone's own "embedding", or the "mean" of its maps. By
            default, what `load_backbone` chooses.
        names: Whether what the labels say counts as evidence, which needs a backbone with a text tower, such as "best".
            A mapping gives words to read in place of some labels.
        seed: Decides the folds of the cross-validation, any augmented views and any random start.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        report_: The cross-validated accuracy, each class's recall, and mistaken and duplicated images.

    Example:
        >>> dark, light = np.zeros((32, 32), np.uint8), np.full((32, 32), 255, np.uint8)
        >>> classifier = Classifier(backbone="fast").fit([dark, light], ["dark", "light"])
        >>> classifier.predict([light - 9]).tolist()
        ['light']
    """

    def __init__(
        self,
        method: str | Method = "pyramid",
        backbone: Location | nnx.Module = "accurate",
        *,
        image_size: int | None = None,
        pooling: str | None = None,
        names: bool | Mapping[Any, str] = False,
        seed: int = 0,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.image_size = image_size
        self.pooling = pooling
        self.names = names
        self.seed = seed

    def fit(self, X: Any, y: Any = None, unlabelled: Any = None) -> Self:
        """Learns from up to 50,000 labelled images. One class is enough for `score_samples`.

        With `names`, the images may be an empty list, or every class folder empty: the names alone then decide.

        Args:
            X: Images. Without `y`, a folder of class folders, a CSV of paths and labels, or a list of those.
            y: A label for each image.
            unlabelled: Up to 100,000 more images, for a method that reads such; "pyramid" then becomes "pyramid_pool".
        """
        check_integer("seed", self.seed, minimum=0, maximum=2**32 - 1)
        method = self._method_for(self._chosen_method(), unlabelled)
        only_names = None if checked_names(self.names) is False else labels_without_images(X, y)
        if unlabelled is not None and only_names:
            raise InputError("Unlabelled images need some labelled ones; label a few, or leave them out.")
        labelled = Labelled([], only_names) if only_names else read_labelled(X, y, "train", _MAX_IMAGES)
        return self._learn(labelled, method, unlabelled, None)

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, unlabelled: Any = None) -> Self:
        """Adds images or classes. The result is that of one `fit` to everything, though the old images are not read.

        A method that tunes the backbone or reads augmented views cannot do this, nor can a classifier that the first
        release saved. Images of more than 8 bits keep the levels of the first fit.

        Args:
            X, y: As for `fit`, which this is if there has been none.
            classes: Ignored, since a class may first appear at any time. It is part of scikit-learn's convention.
            unlabelled: As for `fit`. Those of an earlier fit are not kept, and must be given again.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y, unlabelled)
        model = self.model_
        check_extensible(model, has_pool=unlabelled is not None)
        chosen, has_images = self._chosen_method(), len(model.gallery.labels) > 0
        # A method's name may have come to mean other settings. One that specialises must see the whole support again.
        method = self._method_for(model.method if has_images and not can_specialize(chosen) else chosen, unlabelled)
        images, labels, layout = read_labelled(X, y, "train", _MAX_IMAGES)
        if not images:
            raise InputError("There are no images to add; give some.")
        if len(labels := all_labels(model, labels)) > _MAX_IMAGES:
            raise InputError(f"That would make more than {_MAX_IMAGES:,} labelled images, which is the limit.")
        if layout is not None:
            warn_of_alike(dict.fromkeys(labels), "the old and the new labels")
        return self._learn(Labelled(images, labels, layout), method, unlabelled, model)

    def predict(self, X: Any) -> np.ndarray:
        """Returns each image's likeliest label. A folder's images, at any depth, come in name order."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns probabilities [images, classes], calibrated as though the classes were equally common."""
        return np.reshape([answer.probabilities for answer in self._answers(queries(X))], (-1, len(self.classes_)))

    def decision_function(self, X: Any) -> np.ndarray:
        """Returns the logits [images, classes] of those probabilities; with two classes, the second's log-odds."""
        logits = np.reshape([answer.logits for answer in self._answers(queries(X))], (-1, len(self.classes_)))
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def score_samples(self, X: Any) -> np.ndarray:
        """Returns each image's familiarity, from 0 to 1: the share of known images that seem stranger than it.

        To refuse what is none of the classes, at the cost of about 5% of the known images, refuse those below 0.05.
        """
        check_is_fitted(self)
        self.model_.check_familiarity()
        pooled = self.transform(X)
        return self.model_.familiarity_of(pooled) if len(pooled) else np.zeros(0)

    def transform(self, X: Any) -> np.ndarray:
        """Returns each image's pooled features [images, channels], which fitting does not change."""
        pooled = [answer.pooled for answer in self._answers(queries(X), pools=True)]
        return np.array(pooled, np.float32).reshape(-1, self.model_.gallery.vectors.shape[1])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Returns the accuracy on labelled images, given as for `fit`. Of a source with splits, it reads `test`.

        A label matches a class as it is, or else as text (0 matches "0"), or else if only that class is spelled alike.
        Other labels count as wrong, with a warning.
        """
        check_is_fitted(self)
        images, labels, _ = read_labelled(X, y, "test")
        if not images:
            raise InputError("There are no images to score; give some.")
        numbers = class_numbers(labels, self.model_.labels)
        predicted = [answer.logits.argmax() for answer in self._answers(images)]
        return float(np.average(predicted == numbers, weights=sample_weight))

    def suggest(self, X: Any, count: int) -> list[str] | list[int]:
        """Picks the images that are most worth labelling. Once it is fitted, it picks what its own images leave out.

        Args:
            X: Images, up to 100,000.
            count: How many to pick.

        Returns:
            Their paths if `X` is a folder, and otherwise their places in it, the most useful first.
        """
        check_integer("count", count, minimum=1)
        images = at_most(queries(X), MAX_UNLABELLED, "unlabelled")
        known = self.model_ if hasattr(self, "model_") else self._load_backbone()
        picked, unreadable = suggest_images(images, count, known)
        if unreadable:
            raise unreadable[0]
        return [images[place].name for place in picked] if isinstance(X, str | os.PathLike) else picked

    def explain(self, image: Any, *others: "Classifier", label: Any = None) -> "Figure":
        """Draws where the evidence for a label lies in one image, beside the nearest support images.

        Args:
            image: A path, a PIL image or an array.
            others: More classifiers, each of which gets a row.
            label: By default, the one that each classifier predicts.

        Returns:
            A matplotlib figure that pyplot does not know of. Write it with its `savefig`.
        """
        for classifier in (self, *others):
            check_is_fitted(classifier)
        source, *more = sources([image])
        if more:
            raise InputError(f"{image} is a folder; give one image.")
        return draw_explanation(source, [classifier.model_ for classifier in (self, *others)], label)

    def export(self, path: Location, *, int8: bool = False) -> None:
        """Writes one ONNX file, checks it against this classifier, and logs how closely they agree.

        The file takes `images` (uint8, [N, H, W, 3], of any size) and gives `probabilities` and `familiarity`. Its
        metadata has the labels as JSON under `classes`. It needs `pip install 'ifr_jax[onnx]'`.

        Args:
            path: A new file, or an earlier export.
            int8: Whether to round the backbone's weights to bytes, which makes the file smaller and less exact.
        """
        from ifr_jax.classifier.export.onnx_file import export_model

        check_is_fitted(self)
        _log.info("%s", export_model(self.model_, local_path(path), int8))

    def save(self, folder: Location, *, private: bool = False) -> None:
        """Writes a folder that loads offline and without the images.

        Args:
            folder: New, empty or an older classifier.
            private: Whether to leave out the images' thumbnails and paths. Their features stay. A classifier that
                was loaded from such a folder is always saved so.
        """
        check_is_fitted(self)
        model, report = self.model_, self.report_
        name = os.fspath(self.backbone) if isinstance(self.backbone, str | os.PathLike) else None
        if private or model.is_private:
            model, report, name = model.made_private(), report.without_paths(), name if name in SHORT_NAMES else None
        size = None if self.image_size is None else int(self.image_size)
        settings = {
            "method": self.method,
            "backbone": name,
            "image_size": size,
            "pooling": self.pooling,
            "names": checked_names(self.names),
            "seed": int(self.seed),
        }
        saving.save(local_path(folder), model, report, settings)

    @classmethod
    def load(cls, folder: Location) -> Self:
        """Reads what `save` wrote."""
        model, report, settings = saving.load(local_path(folder))
        classifier = cls(**settings).set_params(backbone=settings["backbone"] or model.backbone)
        classifier.model_, classifier.report_, classifier.classes_ = model, report, model.classes
        return classifier

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array, tags.input_tags.string = False, True, True
        tags.target_tags.required = False
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"pooling": "mean", "names": False} | state)  # For a pickle from before those settings.

    def _chosen_method(self) -> Method:
        (method,) = named_methods([self.method] if isinstance(self.method, str) else {"given": self.method}).values()
        return method

    @staticmethod
    def _method_for(method: Method, unlabelled: Any) -> Method:
        if unlabelled is not None and not (method := method.with_pool()).needs.unlabelled:
            raise InputError(f"Method {kind_of(method)} reads no unlabelled images; leave them out, or use another.")
        return method

    def _learn(self, labelled: Labelled, method: Method, unlabelled: Any, earlier: Model | None) -> Self:
        """Fits to an earlier model's images and to these. The labels are those of both."""
        classes, numbers = encode_labels(labelled.labels)
        labels, names = classes.tolist(), checked_names(self.names)
        if len(labels) < 2 and not labelled.images:
            raise InputError(f"A classifier needs images, or the names of 2 classes or more; there are {len(labels)}.")
        if labelled.layout is None:  # A dataset's reader has warned already.
            warn_of_alike(labels, "the labels")
        pool = [] if unlabelled is None else at_most(queries(unlabelled), MAX_UNLABELLED, "unlabelled")
        texts = None if names is False else captions(labels, names)
        embedder = Embedder(self._load_backbone()) if earlier is None else earlier.embedder
        if earlier is not None and earlier.names is not None and earlier.labels == tuple(labels):
            name_vectors = np.asarray(earlier.names.vectors)
        else:
            name_vectors = None if texts is None else text_vectors(texts, self.backbone, embedder.backbone)

        if name_vectors is not None and not labelled.images:
            self.model_, report = model_from_names(name_vectors, labels, embedder.backbone)
        else:
            kept = earlier if earlier is not None and len(earlier.gallery.labels) else None
            task = Task(labelled.images, numbers, labels, pool, name_vectors, kept)
            self.model_, report = fit_model(task, method.for_backbone(embedder.backbone), embedder, self.seed)
        self.classes_, self.report_ = classes, dataclasses.replace(report, layout=None if earlier else labelled.layout)
        return self

    def _answers(self, images: Iterable[Source], pools: bool = False) -> Iterator[Answer]:
        check_is_fitted(self)
        for _, answer in label_stream(self.model_, images, pools):
            if isinstance(answer, InputError):
                raise answer
            yield answer

    def _load_backbone(self) -> Backbone:
        return classifier_backbone(self.backbone, self.image_size, self.pooling)


def classifier_backbone(given: Location | nnx.Module, size: int | None = None, pooling: str | None = None) -> Backbone:
    """Loads a backbone as a classifier does."""
    if isinstance(given, str) and given in _NEVER_PATHS:
        return as_backbone(SHORT_NAMES[given], size, WHOLE_FRAME, pooling)
    return as_backbone(given, size, None, pooling)
