"""A classifier's folder.

It holds the backbone, so it works offline and without the images. Saving to an existing classifier replaces it, and a
kill at any point leaves the old or the new: the folder holds numbered Orbax checkpoints, of which the highest counts,
and a save adds the next by one rename before it removes the others. Any other folder that is not empty is refused.

| Arrays | Contents |
|---|---|
| `backbone:*` | The weights, as in a converted backbone |
| `state:*` | What the method learned |
| `gallery:*` | Each labelled image's class, pooled features and, unless the classifier is private, 64 px thumbnail |
| `support:*` | What the method read of each, unless that was the image itself |
| `held_out` | The logits that each got when it was left out, or NaN |
| `copies` | For each, the number of the first that looks the same |
| `names:*` | The `vectors`, `offsets` and `weight` of the classes' names, if they count |

| Metadata | Contents |
|---|---|
| `format`, `version` | `ifr_jax.classifier`, and 6 |
| `sha256`, `metadata_sha256` | Checksums of the arrays, and of the rest |
| `backbone`, `method`, `settings` | Their descriptions, and the arguments of `Classifier` |
| `scale` | The factor that calibrates the logits |
| `decoding` | The levels of deep images, and the least size of a reduced JPEG |
| `num_support`, `num_unlabelled` | How many images the method was given, with padding |
| `outline` | The containers and shapes of `state`, if they are plain ones |
| `classes`, `paths`, `report` | Python literals. A private classifier has no path in any |

The form of what a method learned, as JSON, so that loading need not trace its `fit` to find that.
"""

import ast
import dataclasses
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ifr_jax.backbones.registry import build
from ifr_jax.backbones.saving import describe_backbone, restore_checkpoint, storable_tensors
from ifr_jax.classifier.predicting import Gallery, Model
from ifr_jax.classifier.report import Report
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.outputs import MAPS
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError, first_line
from ifr_jax.features.embedder import Embedder
from ifr_jax.fields import settings_of
from ifr_jax.legacy.classifiers import with_offsets
from ifr_jax.methods.registry import check_method_storable, describe_method, restore_method
from ifr_jax.storage.arrays import fill_leaves, named_leaves, section
from ifr_jax.storage.folders import read_last, write_next
from ifr_jax.storage.formats import Format

_ARRAY = "array"
_SEQUENCES = {"list": list, "tuple": tuple}


class NoOutlineError(Exception):
    """A pytree holds more than arrays, None, lists, tuples, named tuples and dictionaries by text; or has changed."""


def outline(tree: Any) -> Any:
    """Describes a pytree's containers."""
    kind = type(tree)
    if tree is None:
        return None
    if kind in _SEQUENCES.values():
        return [kind.__name__, list(map(outline, tree))]
    if kind is dict and all(type(key) is str for key in tree):
        return ["dict", {key: outline(value) for key, value in tree.items()}]
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        fields = {name: outline(value) for name, value in tree._asdict().items()}
        return [f"{kind.__module__}:{kind.__qualname__}", fields]
    if isinstance(tree, jax.Array) and not jax.dtypes.issubdtype(tree.dtype, jax.dtypes.prng_key):
        return [_ARRAY, list(tree.shape)]
    raise NoOutlineError


def shapes_of(described: Any) -> Any:
    """Returns a pytree of shapes in the described form. It imports nothing, and calls only named tuples."""
    if described is None:
        return None
    kind, content = described
    if kind == _ARRAY:
        return jax.ShapeDtypeStruct(content, float)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(shapes_of, content))
    fields = {name: shapes_of(value) for name, value in content.items()}
    return fields if kind == "dict" else _named_tuple(kind, set(fields))(**fields)


def _named_tuple(path: str, fields: set[str]) -> Any:
    module, _, name = path.partition(":")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(found, type) and issubclass(found, tuple) and set(getattr(found, "_fields", ())) == fields):
        raise NoOutlineError
    return found


FORMAT = Format("classifier", 6, "Give a folder written by `ifr fit` or `Classifier.save`.")


def save(folder: Path, model: Model, report: Report, settings: dict[str, Any]) -> None:
    """Stores a model, its report, and the estimator's parameters, whose `method` is a name or is unspecialised."""
    weights = storable_tensors(model.backbone)
    check_method_storable(model.method)
    if not isinstance(given := settings["method"], str):
        check_method_storable(given)
        settings = settings | {"method": describe_method(given)}
    metadata = {
        "backbone": describe_backbone(model.backbone),
        "method": describe_method(model.method) | {"revision": model.revision},
        "settings": settings | {"names": _literal(settings["names"])},
        "classes": _literal(list(model.labels)),
        "paths": _literal(model.paths),
        "outline": _outline_of(model.state),
        "scale": model.scale,
        "num_support": model.num_support,
        "num_unlabelled": model.num_unlabelled,
        "decoding": model.decoding.describe(),
        "report": _literal(dataclasses.asdict(report)),
    }
    trees = {
        "backbone": weights,
        "state": model.state.learned,
        "names": model.names,
        "gallery": model.gallery if len(model.gallery.labels) else None,  # Orbax stores no empty array.
        "support": model.support,
        "copies": model.copies if len(model.gallery.labels) else None,
        "held_out": model.held_out,
    }
    write_next(FORMAT, folder, named_leaves(trees), metadata)


def load(folder: Path) -> tuple[Model, Report, dict[str, Any]]:
    """Returns what `save` was given."""
    arrays, metadata = read_last(FORMAT, folder)
    try:
        checkpoint = restore_checkpoint(section(arrays, "backbone"), metadata["backbone"])
        backbone = build(checkpoint)
        stored = restore_method(metadata["method"])  # Its settings have been through `for_backbone` already.
        method = stored.for_backbone(backbone).replace(**settings_of(stored))
        labels, shown = tuple(ast.literal_eval(metadata["classes"])), section(arrays, "gallery")
        gallery = Gallery(shown.pop("thumbnails", None), **shown) if shown else Gallery.empty(backbone.pooled_width())
        num_support = metadata["num_support"] or len(gallery.labels)
        padded_labels = np.resize(gallery.labels, num_support)
        empty = _outlined_state(metadata["outline"]) or _traced_state(
            method, Embedder(backbone), padded_labels, len(labels), metadata["num_unlabelled"]
        )
        learned = fill_leaves({"state": empty.learned}, with_offsets(arrays))["state"]
        names = section(arrays, "names")
        model = Model(
            backbone=backbone,
            method=method,
            state=empty.replace(learned=jax.device_put(learned)),
            names=NameScores(**jax.device_put(names)) if names else None,
            scale=metadata["scale"],
            gallery=gallery,
            support=section(arrays, "support") or None,
            held_out=arrays.get("held_out"),
            labels=labels,
            num_support=num_support,
            num_unlabelled=metadata["num_unlabelled"],
            decoding=Decoding.restore(metadata["decoding"]),
            revision=metadata["method"]["revision"],
            copies=arrays.get("copies"),
            paths=ast.literal_eval(metadata["paths"]),
        )
        settings = metadata["settings"] | {"names": ast.literal_eval(metadata["settings"]["names"])}
        if not isinstance(settings["method"], str):
            settings |= {"method": restore_method(settings["method"])}
        return model, Report(**ast.literal_eval(metadata["report"])), settings
    except InputError as error:
        raise InputError(f"Cannot load {folder}. {error}") from error
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder} does not fit this version of its method or of ifr_jax ({first_line(error)}); "
            "use the version that saved it, or a later one."
        ) from error


def _outline_of(state: Fitted) -> dict[str, Any] | None:
    try:
        return {"learned": outline(state.learned), "num_channels": state.num_channels}
    except NoOutlineError:
        return None


def _outlined_state(described: dict[str, Any] | None) -> Fitted | None:
    try:
        return None if described is None else Fitted(shapes_of(described["learned"]), described["num_channels"])
    except NoOutlineError:
        return None


def _traced_state(
    method: Method, embedder: Embedder, labels: np.ndarray, num_classes: int, num_unlabelled: int
) -> Fitted:
    """Returns the shape of what `fit` made, where no outline tells it."""
    needs, size = method.needs, len(labels)
    layout = embedder.layout(needs.representation)
    views = embedder.layout(MAPS).for_images(needs.num_views, size) if needs.num_views else None
    support = Support(layout.for_images(size), labels, num_classes, views)
    pool = Queries(layout.for_images(num_unlabelled)) if num_unlabelled else None
    return jax.eval_shape(method.fit, support, unlabelled=pool)


def _literal(value: Any) -> str:
    """Returns Python's own spelling, which keeps 1, 1.0, "1" and (1,) apart and is read without running anything."""
    try:
        if ast.literal_eval(text := ascii(value)) == value:
            return text
    except (SyntaxError, ValueError):
        pass
    raise InputError("Only labels that are text, numbers, bytes, None or tuples of those can be saved; convert them.")
