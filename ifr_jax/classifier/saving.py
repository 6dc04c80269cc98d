"""A classifier's folder; docs/classifying.md describes the format."""

import ast
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ifr_jax.backbones.architectures import MODULES, build
from ifr_jax.backbones.converted import describe, described
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.classifier.assessment import Report
from ifr_jax.classifier.inputs import as_classes
from ifr_jax.classifier.model import Gallery, Model
from ifr_jax.core.errors import InputError, first_line
from ifr_jax.core.method import Method, hyperparameters
from ifr_jax.core.support import Support
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods.registry import METHODS, SPECIALISED
from ifr_jax.storage.arrays import Format, named_leaves, section

FORMAT = Format("classifier", 1, "Give a folder written by `ifr fit` or `Classifier.save`.")

_KINDS = METHODS | SPECIALISED


def save(folder: Path, model: Model, report: Report, settings: dict[str, Any]) -> None:
    """Stores a model, its report, and the estimator's parameters, whose `method` is the unspecialised one."""
    backbone: Any = model.backbone
    if type(backbone) not in MODULES.values():
        raise InputError(f"Only the library's backbones can be saved, not a {type(backbone).__name__}; use pickle.")
    metadata = {
        "backbone": describe(backbone),
        "method": _describe_method(model.method),
        "settings": settings | {"method": _describe_method(settings["method"])},
        "classes": _literal(model.classes.tolist()),
        "scale": model.scale,
        "report": _literal(dataclasses.asdict(report)),
    }
    trees = {"backbone": to_tensors(backbone), "state": model.state.learned, "gallery": model.gallery}
    FORMAT.write_next(folder, named_leaves(trees), metadata)


def load(folder: Path) -> tuple[Model, Report, dict[str, Any]]:
    """Returns what `save` was given."""
    arrays, metadata = FORMAT.read_last(folder)
    backbone = build(described(section(arrays, "backbone"), metadata["backbone"], folder), str(folder))
    try:
        method = _described_method(metadata["method"]).for_backbone(backbone)
        classes, gallery = as_classes(ast.literal_eval(metadata["classes"])), Gallery(**section(arrays, "gallery"))

        # The state's structure is whatever `fit` would return for a support of this size.
        one = Embedder(backbone).layout(method.needs.representation).shapes
        features = jax.tree.map(lambda x: x.update(shape=(len(gallery.labels), *x.shape[1:])), one)
        views = features.update(shape=(method.needs.num_views, *features.shape)) if method.needs.num_views else None
        empty = jax.eval_shape(lambda m, s: m.fit(s), method, Support(features, gallery.labels, len(classes), views))
        values = [arrays[name] for name in named_leaves({"state": empty.learned}, convert=False)]
        state = jax.device_put(jax.tree.unflatten(jax.tree.structure(empty), values))

        settings = metadata["settings"] | {"method": _described_method(metadata["settings"]["method"])}
        report = Report(**ast.literal_eval(metadata["report"]))
        return Model(backbone, method, state, classes, metadata["scale"], gallery), report, settings
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} holds what this version does not know ({first_line(error)}); upgrade.") from error


def _describe_method(method: Method | str) -> Any:
    if isinstance(method, str):
        return method
    for kind, cls in _KINDS.items():
        if type(method) is cls:
            fields = {name: np.asarray(value).tolist() for name, value in hyperparameters(method).items()}
            return {"kind": kind, "fields": fields}
    raise InputError(f"Only the library's methods can be saved, not a {type(method).__name__}; use pickle.")


def _described_method(description: Any) -> Any:
    if isinstance(description, str):
        return description
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in description["fields"].items()}
    return _KINDS[description["kind"]](**fields)


def _literal(value: Any) -> str:
    """Returns Python's own spelling, which keeps 1, 1.0, "1" and (1,) apart and is read without running anything."""
    try:
        if ast.literal_eval(text := ascii(value)) == value:
            return text
    except (SyntaxError, ValueError):
        pass
    raise InputError("Only labels that are text, numbers, bytes, None or tuples of those can be saved; convert them.")
