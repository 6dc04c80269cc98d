"""The classifier that users hold."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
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
from ifr_jax.classifier.class_names import captions, checked_names
from ifr_jax.classifier.explaining import draw_explanation
from ifr_jax.classifier.fitting import Task, fit_model
from ifr_jax.classifier.inputs import Labelled, at_most, queries, read_labelled, sources
from ifr_jax.classifier.labelling import label_stream
from ifr_jax.classifier.names_only import labels_without_images, model_from_names
from ifr_jax.classifier.pickles import alias_moved_classes
from ifr_jax.classifier.targets import class_numbers, encode_labels
from ifr_jax.core.method import Method
from ifr_jax.data.labels import warn_of_alike
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.originals import Source
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.storage.paths import Location, local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEVER_PATHS = ("accurate", "fast")  # Elsewhere a local path takes precedence over a name.
_MAX_IMAGES, _MAX_UNLABELLED = 50_000, 100_000

alias_moved_classes()  # Unpickling a classifier imports this module before any other.


class Classifier(ClassifierMixin, BaseEstimator):
    """Labels images, after seeing a few of each class. It follows scikit-learn's conventions.

    Images are a folder, or a sequence of paths, PIL images or arrays [H, W] or [H, W, channels].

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
        report_: The cross-validated accuracy, confused classes, and suspect and duplicated images.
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
        """Learns from images and their labels; or, without labels, from class folders or a CSV of paths and labels.

        `unlabelled` is more images, for a method that reads such; "pyramid" then becomes "pyramid_pool". With `names`,
        the images may be an empty list, or every class folder empty: the names alone then decide.
        """
        check_integer("seed", self.seed, minimum=0, maximum=2**32 - 1)
        (method,) = named_methods([self.method] if isinstance(self.method, str) else {"given": self.method}).values()
        names = checked_names(self.names)
        only_names = None if names is False else labels_without_images(X, y)
        images, labels, layout = Labelled([], only_names) if only_names else read_labelled(X, y, "train", _MAX_IMAGES)
        classes, numbers = encode_labels(labels)
        if len(classes) < 2:
            raise InputError(f"A classifier needs images of 2 classes or more, and these have {len(classes)}.")
        if layout is None:  # A dataset's reader has warned already.
            warn_of_alike(classes.tolist(), "the labels")
        if unlabelled is not None and only_names:
            raise InputError("Unlabelled images need some labelled ones; label a few, or leave them out.")
        if unlabelled is not None and not (method := method.with_pool()).needs.unlabelled:
            raise InputError(f"Method {kind_of(method)} reads no unlabelled images; leave them out, or use another.")
        pool = [] if unlabelled is None else at_most(queries(unlabelled), _MAX_UNLABELLED, "unlabelled")
        texts = None if names is False else captions(classes.tolist(), names)
        backbone = self._load_backbone()
        name_vectors = None if texts is None else text_vectors(texts, self.backbone, backbone)
        if only_names and name_vectors is not None:
            self.model_, report = model_from_names(name_vectors, classes.tolist(), backbone)
        else:
            task = Task(images, numbers, classes.tolist(), pool, name_vectors)
            self.model_, report = fit_model(task, method, backbone, self.seed)
        self.classes_, self.report_ = classes, dataclasses.replace(report, layout=layout)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns probabilities [images, classes]. A folder's images, at any depth, come in name order."""
        check_is_fitted(self)
        return self._probabilities(queries(X))

    def predict(self, X: Any) -> np.ndarray:
        """Returns each image's likeliest label."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Returns the accuracy on labelled images, given as for `fit`. Of a source with splits, it reads `test`."""
        check_is_fitted(self)
        images, labels, _ = read_labelled(X, y, "test")
        if not images:
            raise InputError("There are no images to score; give some.")
        numbers = class_numbers(labels, self.model_.labels)
        return float(np.average(self._probabilities(images).argmax(axis=1) == numbers, weights=sample_weight))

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

    def save(self, folder: Location) -> None:
        """Writes a folder that loads offline and without the images. It may be new, empty or an older classifier."""
        check_is_fitted(self)
        name = os.fspath(self.backbone) if isinstance(self.backbone, str | os.PathLike) else None
        size = None if self.image_size is None else int(self.image_size)
        settings = {
            "method": self.method,
            "backbone": name,
            "image_size": size,
            "pooling": self.pooling,
            "names": checked_names(self.names),
            "seed": int(self.seed),
        }
        saving.save(local_path(folder), self.model_, self.report_, settings)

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

    def _probabilities(self, images: Iterable[Source]) -> np.ndarray:
        rows = []
        for _, row in label_stream(self.model_, images):
            if isinstance(row, InputError):
                raise row
            rows.append(row)
        return np.reshape(rows, (-1, len(self.classes_)))

    def _load_backbone(self) -> Backbone:
        if isinstance(self.backbone, str) and self.backbone in _NEVER_PATHS:
            return as_backbone(SHORT_NAMES[self.backbone], self.image_size, WHOLE_FRAME, self.pooling)
        return as_backbone(self.backbone, self.image_size, None, self.pooling)
