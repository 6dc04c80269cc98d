"""`Classifier`, the scikit-learn estimator that users hold."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ifr_jax.backbones.loading import as_backbone, quick_name
from ifr_jax.classifier import Settings, editing, saving
from ifr_jax.classifier.defects import score_of
from ifr_jax.classifier.explaining import draw_explanation
from ifr_jax.classifier.fitting import fit_classifier
from ifr_jax.classifier.inputs import queries, read_labelled, read_unlabelled, sources
from ifr_jax.classifier.inspection import enlarged
from ifr_jax.classifier.labels import as_classes, as_list, class_numbers
from ifr_jax.classifier.predicting import Model, answer_all, softmax
from ifr_jax.classifier.report import Estimate, Report
from ifr_jax.classifier.suggesting import suggest_images
from ifr_jax.core.method import Method
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.devices import pipeline
from ifr_jax.storage.files import Location, local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_log = logging.getLogger(__name__)


class Assessment(NamedTuple):
    """A classifier's outputs, with a row for each image."""

    labels: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray | None
    anomaly: np.ndarray | None


class Classifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Labels images, after seeing a few of each class. It follows scikit-learn's conventions.

    Images are a folder; or a sequence or an iterator of paths, files' bytes, open files, PIL images and arrays. An
    iterator may reuse one object, as a camera's buffer does. An array is [H, W] or [H, W, 1, 3 or 4] in RGB order, and
    holds booleans, integers to 255, `uint16`, or floats from 0 to 1. One array [N, H, W] is N grey images, unless W is
    1, 3 or 4. A labelled image is known by the pixels that the backbone sees: it counts once, and has one label.

    Labels are any hashable values, and come back as given. Missing ones are refused, and so are fractions that mostly
    occur once, as in a regression. Bad input, an unreadable image included, raises `ValueError`.

    Args:
        method: A method's name, the work folder of `ifr train`, or an instance with your own hyperparameters.
        backbone: "fast" (ResNet-18), "accurate" (DINOv2-small), "best" (SigLIP), anything else that `load_backbone`
            takes, or a loaded backbone. "accurate:quick" trades some accuracy for speed.
        image_size: Replaces that of a backbone given by name.
        pooling: What a method that pools reads: the backbone's own "embedding", or the "mean" of its maps. By
            default, what `load_backbone` chooses.
        names: Whether what the labels say counts as evidence, which needs a backbone with a text tower, such as "best".
            A mapping gives words to read in place of some labels.
        seed: Decides the folds of the cross-validation, any augmented views and any random start.
        normal: The class that is free of defects. The classifier then compares each patch of an image with that class's
            patches, and gives that label to the images that it does not flag. An only class is taken to be normal.
        false_alarms: The share of later good images that may be flagged, up to 0.5.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns. Assigning it renames them.
        estimate_: The `accuracy` to expect on later images, and the `low` and `high` ends of its 95% interval, each
            from 0 to 1. It is None if the images cannot tell, and `report_.advice` then says what to photograph.
        report_: The cross-validated accuracy, each class's recall, and mistaken and duplicated images.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Classifier
        >>> dark, light = np.zeros((32, 32), np.uint8), np.full((32, 32), 255, np.uint8)
        >>> classifier = Classifier(backbone="fast").fit([dark, light], ["dark", "light"])
        >>> classifier.predict([light - 9]).tolist()
        ['light']
    """

    __module__ = "ifr_jax"  # Pickles name the class by its public path, which never changes.

    def __init__(
        self,
        method: str | Method = "pyramid",
        backbone: Location | nnx.Module = "accurate",
        *,
        image_size: int | None = None,
        pooling: str | None = None,
        names: bool | Mapping[Any, str] = False,
        seed: int = 0,
        normal: Any = None,
        false_alarms: float = 0.05,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.image_size = image_size
        self.pooling = pooling
        self.names = names
        self.seed = seed
        self.normal = normal
        self.false_alarms = false_alarms

    def fit(self, X: Any, y: Any = None, unlabelled: Any = None, groups: Any = None) -> Self:
        """Learns from up to 50,000 labelled images. One class is enough for `score_samples` and `anomaly_score`.

        With `names`, the images may be an empty list, or every class folder empty: the names alone then decide.

        Args:
            X: Images. Without `y`, a folder of class folders, a CSV of paths and labels, or a list of those.
            y: A label for each image.
            unlabelled: Up to 100,000 more images, for a method that reads such; "pyramid" then becomes "pyramid_pool".
            groups: Each image's sitting, such as its day, object or patient; a group is held out together. It is a
                value for each image; "folder"; a column of the list `X`; or a regular expression, which finds the group
                in each file's name, or with a / in its path. Images without one are clustered by their looks.
        """
        return self._keep(*fit_classifier(Settings.of(self), X, y, unlabelled, groups=groups))

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, unlabelled: Any = None, groups: Any = None
    ) -> Self:
        """Adds images or classes. The result is that of one `fit` to everything, though the old images are not read.

        An image that it has already takes the new label. A method that tunes the backbone or reads augmented views
        cannot do this, nor can a classifier that was saved without its images' features. Images of more than 8 bits
        keep the levels of the first fit, and are refused if those would clip them. If the method has been revised
        since, all is fitted by the new revision, with a warning.

        Args:
            X: As for `fit`, which this is if there has been none.
            y: As for `fit`.
            classes: Ignored, since a class may first appear at any time. It is part of scikit-learn's convention.
            unlabelled: As for `fit`. Those of an earlier fit are not kept, and must be given again.
            groups: As for `fit`. Earlier images keep theirs.
        """
        return self._keep(*fit_classifier(Settings.of(self), X, y, unlabelled, getattr(self, "model_", None), groups))

    def edit(
        self,
        *,
        rename: Mapping[Any, Any] | None = None,
        remove_classes: Iterable[Any] = (),
        remove: Any = (),
        unlabelled: Any = None,
    ) -> Self:
        """Corrects the labelled images, which need not exist any more. The result is that of one `fit` to what is left.

        A classifier that cannot do `partial_fit` can only rename its classes.

        Args:
            rename: The new label of some classes. Classes that get the same label are merged.
            remove_classes: The labels of classes to remove, with their images.
            remove: Images or folders of them to remove. The path that an image was fitted at will do for it.
            unlabelled: As for `partial_fit`.
        """
        is_one = isinstance(remove_classes, str | bytes) or not isinstance(remove_classes, Iterable)
        classes = [remove_classes] if is_one else remove_classes
        return self._adopt(editing.edit(self._saved(), (rename or {}).items(), classes, remove, unlabelled))

    def info(self) -> dict[str, Any]:
        """Returns what `ifr info --json` prints.

        Returns:
            `classes`, with the number of images of each; `images`; `backbone`; `method`; `estimate`, which is None or
            has `accuracy`, `low`, `high` and `images`; and `holds`, which counts `features`, `thumbnails` and `names`.
            If a class is normal, `normal` names it.
        """
        return editing.describe(self._saved())

    @property
    def estimate_(self) -> Estimate | None:
        return self.report_.estimate

    @property
    def classes_(self) -> np.ndarray:
        classes = as_classes(list(self.model_.labels))
        classes.flags.writeable = False  # A change to one item would be lost.
        return classes

    @classes_.setter
    def classes_(self, labels: Any) -> None:
        self._adopt(editing.renamed(self._saved(), as_list(labels)))

    def predict(self, X: Any) -> np.ndarray:
        """Returns each image's likeliest label. A folder's images, at any depth, come in name order."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns probabilities [images, classes], calibrated as though the classes were equally common."""
        return softmax(self._logits(queries(X)))

    def decision_function(self, X: Any) -> np.ndarray:
        """Returns the logits [images, classes] of those probabilities; with two classes, the second's log-odds."""
        logits = self._logits(queries(X))
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def score_samples(self, X: Any) -> np.ndarray:
        """Returns each image's familiarity, from 0 to 1: the share of known images that seem stranger than it.

        To refuse what is none of the classes, at the cost of about 5% of the known images, refuse those below 0.05.
        """
        check_is_fitted(self)
        self.model_.check_familiarity()
        answers = answer_all(self.model_.without_defects, queries(X), with_pooled=True)
        return np.array([answer.familiarity for answer in answers], float)

    def anomaly_score(self, X: Any) -> np.ndarray:
        """Returns each image's anomaly, which is higher for a defect. Above 1, the image is flagged.

        That happens to about the share `false_alarms` of good images, if it was fitted to enough of them.
        """
        check_is_fitted(self)
        if self.model_.check_defects().worth:
            return np.array([answer.anomaly for answer in answer_all(self.model_, queries(X))], float)
        return np.array([score_of(own) for own, _ in self._maps(X)], float)

    def anomaly_map(self, X: Any) -> list[np.ndarray]:
        """Returns an array [H, W] of each image's own size, on the scale of `anomaly_score`."""
        return [enlarged(*pair) for pair in self._maps(X)]

    def assess(self, X: Any) -> Assessment:
        """Returns what `predict`, `predict_proba`, `score_samples` and `anomaly_score` do, and reads each image once.

        Returns:
            `labels`, `probabilities`, `familiarity` and `anomaly`. The last two are None if the classifier has none.
        """
        check_is_fitted(self)
        model, answers = self.model_, list(answer_all(self.model_, queries(X), with_pooled=True))
        probabilities = softmax(np.reshape([answer.logits for answer in answers], (-1, len(model.labels))))
        familiarity = None if model.familiarity is None else np.array([answer.familiarity for answer in answers], float)
        anomaly = None if model.defects is None else np.array([answer.anomaly for answer in answers], float)
        return Assessment(self.classes_[probabilities.argmax(axis=1)], probabilities, familiarity, anomaly)

    def transform(self, X: Any) -> np.ndarray:
        """Returns each image's pooled features [images, channels], which fitting does not change."""
        return self._pooled(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Returns a name for each column of `transform`, as `set_output` uses them. Images have no `input_features`."""
        check_is_fitted(self)
        return np.array([f"classifier{channel}" for channel in range(self.model_.vectors.shape[1])], object)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Returns the accuracy on labelled images, given as for `fit`. Of a source with splits, it reads `test`.

        A label matches a class as it is, or else as text (0 matches "0"), or else if only that class is spelled alike.
        Other labels count as wrong, with a warning.
        """
        check_is_fitted(self)
        images, labels, *_ = read_labelled(X, y, "test")
        if not images:
            raise InputError("There are no images to score; give some.")
        numbers = class_numbers(labels, self.model_.labels)
        return float(np.average(self._logits(images).argmax(axis=1) == numbers, weights=sample_weight))

    def suggest(self, X: Any, count: int) -> list[str] | list[int]:
        """Picks the images that are most worth labelling. Once it is fitted, it picks what its own images leave out.

        Args:
            X: Images, up to 100,000.
            count: How many to pick.

        Returns:
            Their paths if `X` is a folder, and otherwise their places in it.
        """
        check_integer("count", count, minimum=1)
        images = read_unlabelled(X)
        known = getattr(self, "model_", None) or as_backbone(
            quick_name(self.backbone), self.image_size, None, self.pooling
        )
        picked, unreadable = suggest_images(images, count, known)
        if unreadable:
            raise unreadable[0]
        return [images[place].name for place in picked] if isinstance(X, str | os.PathLike) else picked

    def explain(self, image: Any, *others: "Classifier", label: Any = None) -> "Figure":
        """Draws where the evidence for a label lies in one image, beside the nearest support images.

        Args:
            image: A path, a PIL image or an array.
            others: More classifiers, each of which gets a row.
            label: By default, the one that each classifier predicts; one with a normal class then draws its heat map.

        Returns:
            A matplotlib figure that pyplot does not know of. Write it with its `savefig`.
        """
        for classifier in (self, *others):
            check_is_fitted(classifier)
        source, *more = sources([image])
        if more:
            raise InputError(f"{image} is a folder; give one image.")
        return draw_explanation(source, [classifier.model_ for classifier in (self, *others)], label)

    def export(self, path: Location, *, int8: bool = False, overwrite: bool = False) -> None:
        """Writes one ONNX file, checks it against this classifier, and logs how closely they agree.

        The file takes RGB `images` [N, H, W, 3] of any size, and gives `probabilities` and `familiarity`. Its metadata
        has the labels as JSON under `classes`. It needs `pip install 'ifr_jax[onnx]'`.

        With a normal class it also gives `anomaly` [N] and `anomaly_map` [N, H, W]. It cuts every image into the good
        images' grid of tiles, so its answer differs for one that this grid would stretch more than twofold.

        The images are uint8, unless the classifier was fitted to images of more than 8 bits. They are then the raw
        values as float32, with no NaN, and the file applies the `levels` that its metadata has as [black, white]. Give
        such a file an 8-bit image as black + pixels x (white - black) / 255.

        Args:
            path: A new file, or an earlier export that is unchanged.
            int8: Whether to round the backbone's weights to bytes, which makes the file smaller and less exact.
            overwrite: Whether it may replace any other file.
        """
        from ifr_jax.classifier.export import export_model

        check_is_fitted(self)
        _log.info("%s", export_model(self.model_, local_path(path), int8, overwrite))

    def save(
        self, folder: Location, *, keep_images: bool = False, private: bool = False, overwrite: bool = False
    ) -> None:
        """Writes a folder that loads offline and without the images. It holds their features, but no picture or name.

        Args:
            folder: New, empty or a classifier to replace.
            keep_images: Whether to save a thumbnail and the name of each image too. A classifier that is loaded from
                such a folder goes on keeping them.
            private: Whether to leave them out even then.
            overwrite: Whether to replace a classifier that has a class which this one lacks.
        """
        if keep_images and private:
            raise InputError("keep_images and private contradict each other; give one.")
        saving.save(local_path(folder), self._saved(), False if private else keep_images or None, overwrite)

    @classmethod
    def load(cls, folder: Location) -> Self:
        """Reads what `save` wrote."""
        model, report, settings = saving.load(local_path(folder))
        return cls(**settings._asdict())._keep(model, report)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array, tags.input_tags.string = False, True, True
        tags.target_tags.required = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Returns the attributes to pickle. Where it can, the saved format stands for the library's own objects."""
        state = dict(vars(self))
        if not hasattr(self, "model_"):
            return state
        shared = saving.for_sharing(self._saved())
        packed = saving.pack_for_pickle(shared)
        if isinstance(self.backbone, str | os.PathLike):  # For a local one the model's own stands in, as after `load`.
            state |= {"backbone": shared.settings.backbone, "image_size": shared.settings.image_size}
        if packed is None:
            return state | {"model_": shared.model, "report_": shared.report, "method": shared.settings.method}
        del state["model_"], state["report_"], state["method"]
        if _share_weights(state["backbone"], self.model_.backbone):
            del state["backbone"]
        return state | {"saved": packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" in state:
            model, report, settings = saving.unpack_from_pickle(*state.pop("saved"))
            self.__dict__.update(settings._asdict(), model_=model, report_=report)
        self.__dict__.update(state)

    def __copy__(self) -> Self:
        """Copies the attributes as they are, which is quicker than by way of the saved format."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def _keep(self, model: Model, report: Report) -> Self:
        self.model_, self.report_ = model, report
        return self

    def _adopt(self, edited: saving.Saved) -> Self:
        self.names, self.normal = edited.settings.names, edited.settings.normal
        return self._keep(edited.model, edited.report)

    def _saved(self) -> saving.Saved:
        check_is_fitted(self)
        return saving.Saved(self.model_, self.report_, Settings.of(self))

    def _pooled(self, images: Any) -> np.ndarray:
        check_is_fitted(self)
        pooled = [
            answer.pooled for answer in answer_all(self.model_.without_defects, queries(images), with_pooled=True)
        ]
        return np.array(pooled, np.float32).reshape(-1, self.model_.vectors.shape[1])

    def _logits(self, images: Iterable[Source]) -> np.ndarray:
        check_is_fitted(self)
        model = self.model_ if len(self.classes_) > 1 else self.model_.without_defects
        return np.reshape([answer.logits for answer in answer_all(model, images)], (-1, len(self.classes_)))

    def _maps(self, images: Any) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
        """Yields each image's map of patches, and its size."""
        check_is_fitted(self)
        defects = self.model_.check_defects()
        return pipeline(lambda own: (defects.map_of(image := self.model_.full_image(own)), image.size), queries(images))


def _share_weights(one: Any, other: Any) -> bool:
    """Tells whether two backbones hold the very same arrays."""
    return list(map(id, jax.tree.leaves(one))) == list(map(id, jax.tree.leaves(other)))
