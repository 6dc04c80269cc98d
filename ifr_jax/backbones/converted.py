"""The Orbax folder that `ifr convert` writes.

Its tree is a flat dictionary of float32 tensors with PyTorch's names and layout. Its custom metadata holds
`format`, `version`, the `module`'s name, the fields of its `architecture` and `preprocessing`, `saw_imagenet`,
`temperature`, and the tensors' `sha256`.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ifr_jax.backbones.architectures import MODULES, Checkpoint, Pretrained
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.core.errors import InputError, first_line
from ifr_jax.storage.arrays import Format, Tensors

FORMAT = Format("backbone", 1, "Give a weights file, or a folder written by `ifr convert`.")
TRAINED = "backbone"
"""Where a training run's folder keeps a series of these, whose arrays `head:*` are any classifier."""


def check_destination(folder: Path) -> None:
    """Refuses a destination that holds anything."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose a new folder, or remove it first.")


def write_converted(backbone: Pretrained, folder: Path) -> None:
    """Saves the backbone in a new folder, which appears whole or not at all."""
    check_destination(folder)
    FORMAT.write(folder, to_tensors(backbone), describe(backbone))


def read_converted(folder: Path) -> Checkpoint:
    """Reads what `write_converted` saved, or the best backbone of a training run."""
    return described(*FORMAT.read_last(folder / TRAINED if (folder / TRAINED).is_dir() else folder), folder)


def describe(backbone: Pretrained) -> dict[str, Any]:
    """Returns all that there is to a backbone besides its tensors, as JSON."""
    return {
        "module": type(backbone).__name__,
        "architecture": dataclasses.asdict(backbone.architecture),
        "preprocessing": dataclasses.asdict(backbone.preprocessing),
        "saw_imagenet": backbone.saw_imagenet,
        "temperature": backbone.temperature,
    }


def described(tensors: Tensors, description: Mapping[str, Any], source: object) -> Checkpoint:
    """Undoes `describe`."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("head:")}
    architectures = {module.__name__: architecture for architecture, module in MODULES.items()}
    try:
        architecture = architectures[description["module"]](**description["architecture"])
        preprocessing = Preprocessing(**description["preprocessing"])
        return Checkpoint(tensors, architecture, preprocessing, description["saw_imagenet"], description["temperature"])
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{source} describes a backbone that this version does not know ({first_line(error)}); upgrade ifr_jax."
        ) from error
