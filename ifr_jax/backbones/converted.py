"""The Orbax folder that `ifr convert` writes, and that a training run keeps its best backbone in.

It holds all of the backbone but a text tower. It is written to a local folder, which must be new or empty, and appears
whole or not at all. It loads from a bucket once it is copied there.

Its tree is a flat dictionary of float32 tensors with PyTorch's layout and names, which for every ViT are timm's. Its
custom metadata has `format` ("ifr_jax.backbone"), `version` (1), `module`, `architecture`, the fields of `Facts`, and
the tensors' `sha256`, which is checked on loading.
"""

import contextlib
from pathlib import Path

from ifr_jax.backbones.contract import Backbone, Checkpoint
from ifr_jax.backbones.saved_form import describe_backbone, restore_checkpoint
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors, named_leaves, section
from ifr_jax.storage.formats import Format
from ifr_jax.storage.orbax_folders import METADATA, write_folder
from ifr_jax.storage.series import check_series, read_last, write_next
from ifr_jax.storage.vacancy import reserving

FORMAT = Format("backbone", "Give a weights file, or a folder written by `ifr convert`.")

_TRAINED = "backbone"
"""Where a training run's folder keeps a series of these."""

_HEAD = "head"  # The section of the arrays that holds a classifier that was trained with the backbone.


def write_converted(backbone: Backbone, folder: Path) -> None:
    """Saves the backbone in a new folder, which appears whole or not at all."""
    with reserving(folder):
        write_folder(FORMAT, folder, to_tensors(backbone.network), describe_backbone(backbone))


def holds_converted(folder: Path) -> bool:
    """Tells whether a folder is meant for `read_converted`, though it may be damaged."""
    if (folder / METADATA).exists() or (folder / _TRAINED).is_dir():
        return True
    with contextlib.suppress(InputError):
        return bool(check_series(FORMAT, folder))
    return False


def read_converted(folder: Path) -> Checkpoint:
    """Reads what `write_converted` saved, or the best backbone of a training run."""
    if (folder / _TRAINED).is_dir():
        return read_trained(folder)[0]
    tensors, description = read_last(FORMAT, folder)
    if (folder / METADATA).exists():  # Only training writes a series. Weights that were converted never chose the mean.
        description = {"pooling": "embedding"} | description
    return restore_checkpoint(_without_head(tensors), description)


def write_trained(folder: Path, backbone: Backbone, head: Tensors) -> None:
    """Replaces the backbone that a training run's folder loads as."""
    tensors = to_tensors(backbone.network) | named_leaves({_HEAD: head})
    write_next(FORMAT, folder / _TRAINED, tensors, describe_backbone(backbone))


def read_trained(folder: Path) -> tuple[Checkpoint, Tensors]:
    """Returns a training run's best backbone, and the tensors of any classifier that was trained with it."""
    if not (folder / _TRAINED).is_dir():
        raise InputError(f"{folder} holds no training run; give the work folder of one.")
    tensors, description = read_last(FORMAT, folder / _TRAINED)
    return restore_checkpoint(_without_head(tensors), description), section(tensors, _HEAD)


def _without_head(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_HEAD}:")}
