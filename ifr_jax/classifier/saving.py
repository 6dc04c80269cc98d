"""A classifier's folder.

It holds the backbone, so it works offline and without the images. Unless they were asked for, it holds no picture and
no file name. Saving to an existing classifier replaces it, and a kill at any point leaves the old or the new: the
folder holds an Orbax checkpoint and `CURRENT.ifr`, which names it, and a save changes that name by one rename before it
removes the old checkpoint. Any other folder that is not empty is refused.

| Arrays | Contents |
|---|---|
| `backbone:*` | The weights, as in a converted backbone |
| `method:*`, `given_method:*` | Any arrays that the method holds, as it was fitted and as it was given |
| `state:*` | What the method learned from the images |
| `gallery:*` | Each labelled image's class, pooled features, digest and sketch, and whether its label is a guess |
| `gallery:thumbnails` | A 64 px copy of each, if images are kept |
| `support:*` | What the method read of each and of any views of it, unless that was the image itself |
| `held_out` | The logits that each got when it was left out, or NaN |
| `copies` | For each, the number of the first that looks the same |
| `clusters`, `gallery:groups` | For each, the number of its sitting; and a hash of any name that the user gave that |
| `defects:*` | With a normal class: patches of some images, the image that each is from, and held-out scores |
| `names:*` | The `vectors`, `offsets` and `weight` of the classes' names, if they count |

| Metadata | Contents |
|---|---|
| `format`, `version` | `ifr_jax.classifier`, and 6 |
| `sha256`, `metadata_sha256` | Checksums of the arrays, and of the rest |
| `backbone`, `method`, `settings` | Their descriptions, with the method's revision; and the arguments of `Classifier` |
| `scale`, `lead_worth` | The factor that calibrates the logits, and how much they count in familiarity |
| `defects` | The normal class, the grid of tiles, the threshold, and how much the method counts |
| `decoding` | The levels of deep images, and the least size of a reduced JPEG |
| `num_support`, `num_unlabelled` | How many images the method was given, with padding |
| `outline` | The containers and shapes of `state`, if they are plain ones |
| `classes`, `paths`, `report` | Python literals. They name images only if those are kept, and then by no whole path |
| `keeps_images` | Whether that was asked for |

A pickle of a fitted classifier holds these same arrays and metadata, if its method and its backbone are built in and
its labels can be saved. Any other pickle holds the library's own objects, and is meant for the same release.
"""

import ast
import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.hub import SHORT_NAMES
from ifr_jax.backbones.joint import PLUS
from ifr_jax.backbones.registry import build
from ifr_jax.backbones.saving import describe_backbone, restore_checkpoint, storable_tensors
from ifr_jax.classifier import Settings
from ifr_jax.classifier.defects import Defects
from ifr_jax.classifier.examples import as_arrays, copies_among, from_arrays
from ifr_jax.classifier.labels import as_list, checked_names
from ifr_jax.classifier.places import with_thumbnails
from ifr_jax.classifier.predicting import Model
from ifr_jax.classifier.report import Report
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.outputs import MAPS
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.legacy.classifiers import complete_arrays
from ifr_jax.methods.registry import METHODS, REVISION, check_method_storable, pack_method, restore_method
from ifr_jax.storage.arrays import Tensors, fill_leaves, named_leaves, section
from ifr_jax.storage.folders import last_metadata, read_last, write_next
from ifr_jax.storage.formats import Format, to_json
from ifr_jax.storage.privacy import shareable_names
from ifr_jax.text import label_key

FORMAT = Format("classifier", 6, "Give a folder written by `ifr fit` or `Classifier.save`.")

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.@-]+")
_SEQUENCES = {"list": list, "tuple": tuple}


class Saved(NamedTuple):
    """All that a classifier's folder holds."""

    model: Model
    report: Report
    settings: Settings


def save(folder: Path, saved: Saved, keep_images: bool | None = None, overwrite: bool = False) -> None:
    """Writes a classifier's folder. `keep_images` is by default what was last asked for, and at first false."""
    if not overwrite:
        _check_no_class_is_lost(folder, saved.model)
    write_next(FORMAT, folder, *_pack(for_sharing(saved, keep_images)))


def for_sharing(saved: Saved, keep_images: bool | None = None) -> Saved:
    """Returns the classifier with no path of this machine, and with both its thumbnails and names or neither."""
    model, report, settings = saved
    if model.keeps_images if keep_images is None else keep_images:
        examples = with_thumbnails(model, range(model.num_images))
        names = shareable_names([example.path for example in examples])
        model = model.replace(
            examples=tuple(own._replace(path=names.get(own.path)) for own in examples), keeps_images=True
        )
    else:
        examples = [example._replace(path=None, thumbnail=None) for example in model.examples]
        model = model.replace(examples=tuple(examples), keeps_images=False)
    if not _is_public_name(settings.backbone):
        settings = settings._replace(backbone=model.backbone, image_size=None)
    if isinstance(settings.method, str | os.PathLike) and settings.method not in METHODS:  # A training run's folder.
        settings = settings._replace(method=model.method)
    return Saved(model, report.without_paths(), settings)


def _check_no_class_is_lost(folder: Path, model: Model) -> None:
    """Refuses to replace a classifier that has a class which this one lacks, unless a person has removed it since."""
    stored, classes = last_metadata(FORMAT, folder) or {}, []
    with contextlib.suppress(KeyError, SyntaxError, ValueError):  # There is none, or it is damaged.
        classes = ast.literal_eval(stored["classes"])
    kept = {label_key(str(label)) for label in (*model.labels, *model.dropped)}
    if lost := [label for label in classes if label_key(str(label)) not in kept]:
        raise InputError(
            f"{folder} has classes that the new classifier lacks: {first_few(lost)}. "
            "Use `ifr add` to keep them, choose another folder, or give --overwrite."
        )


def load(folder: Path) -> Saved:
    """Reads a classifier's folder. A backbone that was not given by name is the model's own in the settings."""
    return _unpack(*read_last(FORMAT, folder), source=folder)


def pack_for_pickle(saved: Saved) -> tuple[Tensors, bytes] | None:
    """Returns the arrays and the metadata as JSON; or None if they cannot be saved, or would need a user's own code."""
    layers = [layer for _, layer in nnx.iter_modules(saved.model.backbone)]
    parts = [saved.model.method, saved.settings.method, *layers]
    packages = {type(part).__module__.partition(".")[0] for part in parts}
    if packages <= {"builtins", "flax", "ifr_jax"}:
        with contextlib.suppress(TypeError, ValueError):
            arrays, metadata = _pack(saved)
            return arrays, to_json(metadata | {"version": FORMAT.version})
    return None


def unpack_from_pickle(arrays: Tensors, text: bytes) -> Saved:
    """Undoes `pack_for_pickle`."""
    metadata, source = json.loads(text), "the pickled classifier"
    return _unpack(arrays, FORMAT.upgrade(metadata, metadata["version"], source), source)


def _pack(saved: Saved) -> tuple[Tensors, dict[str, Any]]:
    """Returns the arrays and the metadata of the tables above."""
    model, report, settings = saved
    weights = storable_tensors(model.backbone)
    check_method_storable(model.method, model.backbone)
    method, learned = pack_method(model.method)
    given, given_arrays = _pack_given_method(settings.method, model)
    patches, defects = (None, None) if model.defects is None else model.defects.packed()
    metadata = {
        "backbone": describe_backbone(model.backbone),
        "method": method | {REVISION: model.revision},
        "settings": _describe_settings(settings) | {"method": given},
        "classes": _literal(list(model.labels)),
        "paths": _literal([example.path for example in model.examples] if model.keeps_images else None),
        "keeps_images": model.keeps_images,
        "outline": _outline_state(model.state),
        "scale": model.scale,
        "defects": defects,
        "lead_worth": model.lead_worth,
        "num_support": model.num_support,
        "num_unlabelled": model.num_unlabelled,
        "decoding": model.decoding.describe(),
        "report": _literal(dataclasses.asdict(report)),
    }
    trees = {
        "backbone": weights,
        "method": learned,
        "given_method": given_arrays,
        "state": model.state.learned,
        "names": model.names,
        "defects": patches,
        "gallery": _gallery(model) if model.num_images else None,  # Orbax stores no empty array.
        "support": model.support,
        "copies": model.copies if model.num_images else None,
        "clusters": model.clusters,
        "held_out": model.held_out if model.num_images else None,
    }
    return named_leaves(trees), metadata


def _gallery(model: Model) -> Tensors:
    return {"labels": model.numbers, "vectors": model.vectors, **as_arrays(model.examples)}


def _unpack(arrays: Tensors, metadata: dict[str, Any], source: object) -> Saved:
    """Undoes `_pack`. The source is what an error calls the classifier."""
    try:
        model = _restore_model(complete_arrays(arrays), metadata)
        return Saved(model, Report(**ast.literal_eval(metadata["report"])), _restore_settings(arrays, metadata, model))
    except InputError as error:
        raise InputError(f"Cannot load {source}. {error}") from error
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"{source} does not fit this version of its method or of ifr_jax ({first_line(error)}); "
            "use the version that saved it, or a later one."
        ) from error


def _restore_model(arrays: Tensors, metadata: dict[str, Any]) -> Model:
    backbone = build(restore_checkpoint(section(arrays, "backbone"), metadata["backbone"]))
    gallery, names, patches = (section(arrays, name) for name in ("gallery", "names", "defects"))
    classes = tuple(ast.literal_eval(metadata["classes"]))
    examples = from_arrays(gallery, classes, ast.literal_eval(metadata["paths"])) if gallery else ()
    model = Model(
        backbone=backbone,
        method=restore_method(metadata["method"], section(arrays, "method"), backbone),
        revision=metadata["method"][REVISION],
        state=Fitted(None, 0),
        scale=metadata["scale"],
        labels=classes,
        decoding=Decoding.restore(metadata["decoding"]),
        examples=examples,
        vectors=gallery["vectors"] if gallery else np.zeros((0, backbone.pooled_width()), np.float32),
        num_support=metadata["num_support"] or len(examples),
        num_unlabelled=metadata["num_unlabelled"],
        names=NameScores(**jax.device_put(names)) if names else None,
        support=section(arrays, "support") or None,
        defects=Defects.restore(patches, metadata["defects"], backbone) if patches else None,
        held_out=arrays.get("held_out"),
        clusters=arrays.get("clusters"),
        lead_worth=metadata.get("lead_worth", 0.0),
        copies=arrays["copies"] if "copies" in arrays else copies_among(examples),
        keeps_images=metadata.get("keeps_images", False),
    )
    shapes = _shapes_from_outline(metadata["outline"]) or _shapes_by_tracing(model)
    learned = fill_leaves({"state": shapes.learned}, arrays)["state"]
    return model.replace(state=shapes.replace(learned=jax.device_put(learned)))


def _pack_given_method(given: str | Method, model: Model) -> tuple[Any, Tensors]:
    """A registered name stays a name. `for_sharing` has put the method itself in place of a training run's folder."""
    if isinstance(given, str):
        return given, {}
    check_method_storable(given, model.backbone)
    return pack_method(given)


def _describe_settings(settings: Settings) -> dict[str, Any]:
    _, backbone, image_size, pooling, names, seed, normal, false_alarms = settings
    is_named = isinstance(backbone, str | os.PathLike)
    return {
        "backbone": os.fspath(backbone) if is_named else None,  # type: ignore[arg-type]
        "image_size": int(image_size) if is_named and image_size is not None else None,
        "pooling": pooling,
        "names": _literal(checked_names(names)),
        "seed": int(seed),
        "normal": _literal(normal if normal is None else as_list([normal])[0]),
        "false_alarms": float(false_alarms),
    }


def _restore_settings(arrays: Tensors, metadata: dict[str, Any], model: Model) -> Settings:
    stored, learned = metadata["settings"], section(arrays, "given_method")
    return Settings(**stored)._replace(
        method=stored["method"] if isinstance(stored["method"], str) else restore_method(stored["method"], learned),
        backbone=stored["backbone"] or model.backbone,
        names=ast.literal_eval(stored["names"]),
        normal=ast.literal_eval(stored.get("normal", "None")),
    )


def _is_public_name(backbone: Any) -> bool:
    """Tells whether a backbone is named by short names and Hub ids alone, with no local path."""
    return isinstance(backbone, str | os.PathLike) and all(
        name in SHORT_NAMES or (_HUB_ID.fullmatch(name) and not os.path.exists(name))
        for name in os.fspath(backbone).split(PLUS)
    )


def _literal(value: Any) -> str:
    """Returns Python's own spelling, which keeps 1, 1.0, "1" and (1,) apart and is read without running anything."""
    try:
        if ast.literal_eval(text := ascii(value)) == value:
            return text
    except (SyntaxError, ValueError):
        pass
    raise InputError("Only labels that are text, numbers, bytes, None or tuples of those can be saved; convert them.")


def _shapes_by_tracing(model: Model) -> Fitted:
    """Returns the state's pytree with shapes for arrays, by tracing the method's `fit`.

    This works for any state, but would make `ifr predict` take a tenth longer for one image. So a plain state has its
    outline stored.
    """
    needs, size = model.method.needs, model.num_support
    layout = model.embedder.layout(needs.representation)
    views = model.embedder.layout(MAPS).for_images(needs.num_views, size) if needs.num_views else None
    support = Support(layout.for_images(size), np.resize(model.numbers, size), len(model.labels), views)
    pool = Queries(layout.for_images(model.num_unlabelled)) if model.num_unlabelled else None
    return jax.eval_shape(model.method.fit, support, unlabelled=pool)


class _NoOutlineError(Exception):
    """A pytree holds something that an outline cannot describe, or an outline names a class that is not found."""


def _outline_state(state: Fitted) -> dict[str, Any] | None:
    """Returns JSON for a state of only arrays, None, lists, tuples, named tuples and dictionaries by text; or None."""

    def outline(tree: Any) -> Any:
        if tree is None:
            return None
        if type(tree) in _SEQUENCES.values():
            return [type(tree).__name__, list(map(outline, tree))]
        if type(tree) is dict and all(type(key) is str for key in tree):
            return ["dict", {key: outline(value) for key, value in tree.items()}]
        if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
            return [type(tree).__name__, {name: outline(value) for name, value in tree._asdict().items()}]
        if isinstance(tree, jax.Array) and not jax.dtypes.issubdtype(tree.dtype, jax.dtypes.prng_key):
            return ["array", list(tree.shape)]
        raise _NoOutlineError

    with contextlib.suppress(_NoOutlineError):
        return {"learned": outline(state.learned), "num_channels": state.num_channels}
    return None


def _shapes_from_outline(stored: dict[str, Any] | None) -> Fitted | None:
    """Undoes `_outline_state`, with shapes for arrays; or returns None. It imports nothing."""

    def shapes(outline: Any) -> Any:
        if outline is None:
            return None
        kind, content = outline
        if kind == "array":
            return jax.ShapeDtypeStruct(content, float)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(shapes, content))
        fields = {name: shapes(value) for name, value in content.items()}
        return fields if kind == "dict" else _find_named_tuple(kind, set(fields))(**fields)

    with contextlib.suppress(_NoOutlineError):
        return None if stored is None else Fitted(shapes(stored["learned"]), stored["num_channels"])
    return None


def _find_named_tuple(name: str, fields: set[str]) -> Any:
    """Returns the only class with this name and these fields, in whichever module it now is."""
    named = [cls for cls in tuple.__subclasses__() if cls.__name__ == name]
    found = [cls for cls in named if set(getattr(cls, "_fields", ())) == fields]
    if len(found) != 1 or found[0].__subclasses__():
        raise _NoOutlineError
    return found[0]
