"""The Orbax folder that `ifr convert` writes.

Its tree is a flat dictionary of float32 tensors with PyTorch's names and layout. Its custom metadata holds
`format`, `version`, the `module`'s name, the fields of its `architecture` and `preprocessing`, `saw_imagenet`,
`temperature`, and the tensors' `sha256`.
"""

import dataclasses
import tempfile
from pathlib import Path

from ifr_jax.backbones.architectures import MODULES, Checkpoint, Pretrained
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.tensors import digest, to_tensors
from ifr_jax.core.errors import InputError, first_line

_FORMAT, _VERSION = "ifr_jax.backbone", 1


def check_destination(folder: Path) -> None:
    """Refuses a destination that holds anything."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose a new folder, or remove it first.")


def write_converted(backbone: Pretrained, folder: Path) -> None:
    """Saves the backbone in a new folder, which appears whole or not at all."""
    import orbax.checkpoint as ocp

    check_destination(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    tensors = to_tensors(backbone)
    metadata = {
        "format": _FORMAT,
        "version": _VERSION,
        "module": type(backbone).__name__,
        "architecture": dataclasses.asdict(backbone.architecture),
        "preprocessing": dataclasses.asdict(backbone.preprocessing),
        "saw_imagenet": backbone.saw_imagenet,
        "temperature": backbone.temperature,
        "sha256": digest(tensors),
    }
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=folder.parent) as scratch:
        staged = Path(scratch, "backbone")
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(staged, tensors, custom_metadata=metadata)
        staged.rename(folder)


def read_converted(folder: Path) -> Checkpoint:
    """Reads what `write_converted` saved."""
    import orbax.checkpoint as ocp

    remedy = "Give a weights file, or a folder written by `ifr convert`."
    if not (folder / "_CHECKPOINT_METADATA").is_file():
        raise InputError(f"{folder} holds no backbone. {remedy}")
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            metadata = checkpointer.metadata(folder.resolve()).custom_metadata or {}
            is_readable = (metadata.get("format"), metadata.get("version")) == (_FORMAT, _VERSION)
            tensors = checkpointer.restore(folder.resolve()) if is_readable else {}
    except Exception as error:  # A damaged folder raises whatever Orbax or TensorStore trips on.
        raise InputError(f"{folder} is damaged ({first_line(error)[:200]}); convert the weights again.") from error

    if metadata.get("format") != _FORMAT:
        raise InputError(f"{folder} is an Orbax checkpoint of something else. {remedy}")
    if metadata.get("version") != _VERSION:
        raise InputError(f"{folder} has format version {metadata.get('version')}, not {_VERSION}; upgrade ifr_jax.")
    if digest(tensors) != metadata.get("sha256"):
        raise InputError(f"{folder} is damaged (its checksum differs); convert the weights again.")
    architectures = {module.__name__: architecture for architecture, module in MODULES.items()}
    try:
        architecture = architectures[metadata["module"]](**metadata["architecture"])
        preprocessing = Preprocessing(**metadata["preprocessing"])
        return Checkpoint(tensors, architecture, preprocessing, metadata["saw_imagenet"], metadata["temperature"])
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{folder} describes a backbone that this version does not know ({first_line(error)}); "
            "upgrade ifr_jax, or convert the weights again."
        ) from error
