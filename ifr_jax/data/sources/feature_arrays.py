"""Checks of the features and labels that a user computed elsewhere."""

import logging

import jax.numpy as jnp
import numpy as np

from ifr_jax.data.labels import may_be_missing, warn_of_alike
from ifr_jax.errors import InputError, first_few

_MAX_COLOURS = 4
_MAX_ASPECT_RATIO = 4  # Of a map. Beyond it, one of the sides is taken to be the channels.
_MAX_VALUE = 1e15  # The sum of a row's squares must stay within float32.
_UNLABELLED = "-1"  # As scikit-learn marks it.

_log = logging.getLogger(__name__)


def validate_given_features(features: np.ndarray, source: str) -> np.ndarray:
    """Returns vectors [N, D] or maps [N, H, W, C] in float32, and refuses whatever else these may be."""
    found = f"In {source}, `features` has shape {list(features.shape)} and type {features.dtype}"
    if features.ndim not in (2, 4) or not features.size:
        raise InputError(f"{found}; give vectors [N, D] or maps [N, H, W, C], and pool any tokens first.")
    if features.ndim == 4:
        _, height, width, channels = features.shape
        is_oblong = max(height, width) > _MAX_ASPECT_RATIO * min(height, width)
        is_channels_first = is_oblong or height != width == channels
        if (height if is_channels_first else channels) <= _MAX_COLOURS:
            raise InputError(f"{found}, as images do; give a backbone's features, which `ifr_jax.embed` computes.")
        if is_channels_first:
            raise InputError(f"{found}, as maps [N, C, H, W] do; move the channels last, or pool to [N, D].")
    if not jnp.issubdtype(features.dtype, jnp.floating):
        raise InputError(f"{found}; if these are features and not pixels, convert them to float32.")

    with np.errstate(over="ignore", invalid="ignore"):
        features = features.astype(np.float32, copy=False)
        within_row = tuple(range(1, features.ndim))
        is_usable = np.maximum(features.max(within_row), -features.min(within_row)) <= _MAX_VALUE
    if rows := np.flatnonzero(~is_usable).tolist():
        raise InputError(
            f"In {source}, `features` holds NaN, infinity or values beyond {_MAX_VALUE:g} in rows {first_few(rows)}; "
            "compute those again, or remove them."
        )
    return features


def rows_by_class(labels: np.ndarray, num_rows: int, source: str) -> dict[str, list[int]]:
    """Returns each class's rows, by its name. Classes come in the order of their first rows."""
    if not labels.ndim or labels.shape[1:] not in ((), (1,)):
        raise InputError(
            f"In {source}, `labels` has shape {list(labels.shape)}; "
            "give one label for each row, and of one-hot rows their argmax."
        )
    if len(labels) != num_rows:
        raise InputError(f"{source} has {num_rows:,} rows of features and {len(labels):,} labels; give one for each.")

    classes: dict[str, list[int]] = {}
    for row, name in enumerate(_as_names(labels.ravel(), source)):
        classes.setdefault(name, []).append(row)
    warn_of_alike(classes, source)
    if marked := [repr(name) for name in classes if may_be_missing(name) or name == _UNLABELLED]:
        _log.warning("In %s, these may stand for a missing label, but count as a class: %s.", source, first_few(marked))
    return classes


def _as_names(labels: np.ndarray, source: str) -> list[str]:
    if labels.dtype.kind == "S":
        return [label.decode(errors="backslashreplace") for label in labels.tolist()]
    if labels.dtype.kind in "Ubiu":
        return list(map(str, labels.tolist()))
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        raise InputError(f"In {source}, `labels` has type {labels.dtype}; give whole numbers or text.")
    numbers = labels.astype(float).tolist()
    if odd := [f"{number:g} in row {row}" for row, number in enumerate(numbers) if not number.is_integer()]:
        raise InputError(f"In {source}, `labels` holds {first_few(odd)}; give whole numbers or text.")
    return [str(int(number)) for number in numbers]
