"""The Orbax folder that `ifr convert` writes, and that a training run keeps its best backbone in.

It holds all of the backbone but a text tower. It is written to a local folder, which must be new or empty, and appears
whole or not at all. It loads from a bucket once it is copied there.

Its tree is a flat dictionary of float32 tensors with PyTorch's layout and names, which for every ViT are timm's. Its
custom metadata has `format` ("ifr_jax.backbone"), `version` (1), `module`, `architecture`, the fields of `Facts`, and
the tensors' `sha256`, which is checked on loading.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.contract import Architecture, Backbone, Checkpoint, Facts
from ifr_jax.backbones.joint import Joint, JointArchitecture, JointFacts, Member
from ifr_jax.backbones.registry import NETWORKS, build
from ifr_jax.errors import InputError, first_line
from ifr_jax.fields import setting_fields
from ifr_jax.legacy.training import stored_backbone, trained_backbone
from ifr_jax.storage.arrays import Tensors, digest, named_leaves, section
from ifr_jax.storage.folders import METADATA, check_series, read_last, reserving, write_folder, write_next
from ifr_jax.storage.formats import Format, complete, describe, restore

FORMAT = Format("backbone", 1, "Give a weights file, or a folder written by `ifr convert`.")

_TRAINED = "backbone"
"""The subfolder in which a training run keeps its best backbones, as a series."""
_HEAD = "head"  # The section of the arrays that holds a classifier that was trained with the backbone.
_HASH_LENGTH = 16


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
    if not (folder / METADATA).exists():  # Only training writes a series.
        description = trained_backbone(description)
    return restore_checkpoint(_without_head(tensors), stored_backbone(description))


def write_trained(folder: Path, backbone: Backbone, head: Tensors) -> None:
    """Replaces the backbone that a training run's folder loads as."""
    tensors = to_tensors(backbone.network) | named_leaves({_HEAD: head})
    write_next(FORMAT, folder / _TRAINED, tensors, describe_backbone(backbone))


def read_trained(folder: Path) -> tuple[Checkpoint, Tensors]:
    """Returns a training run's best backbone, and the tensors of any classifier that was trained with it."""
    if not (folder / _TRAINED).is_dir():
        raise InputError(f"{folder} holds no training run; give the work folder of one.")
    tensors, description = read_last(FORMAT, folder / _TRAINED)
    return restore_checkpoint(_without_head(tensors), trained_backbone(description)), section(tensors, _HEAD)


def describe_backbone(backbone: Backbone) -> dict[str, Any]:
    """Returns the network's description and its facts, as JSON. With its tensors, they make the whole backbone."""
    return describe_network(backbone) | describe(backbone.facts)


def describe_network(backbone: Backbone) -> dict[str, Any]:
    """Returns the name of the network's class, and the fields of its architecture."""
    return {"module": type(backbone.network).__name__, "architecture": describe(backbone.architecture)}


def complete_network(description: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the default of each field that a stored `describe_network` lacks, if the class is registered."""
    if description["module"] not in NETWORKS:
        return dict(description)
    architecture = complete(NETWORKS[description["module"]].architecture, description["architecture"])
    if description["module"] == Joint.__name__:
        architecture["members"] = [complete_network(member) for member in architecture["members"]]
    return {**description, "architecture": architecture}


def restore_checkpoint(tensors: Tensors, description: Mapping[str, Any]) -> Checkpoint:
    """Returns the checkpoint for these tensors and a description from `describe_backbone`."""
    try:
        return Checkpoint(tensors, _restore_architecture(description), _restore_facts(description))
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The description of a {description['module']} is incomplete ({first_line(error)})."
        ) from error


def storable_tensors(backbone: Backbone) -> Tensors:
    """Returns a backbone's tensors, after checking that they and its description rebuild the same network."""
    module = type(backbone.network)
    name = module.__name__
    if name not in NETWORKS or NETWORKS[name].module is not module:
        raise InputError(
            f"Only a registered network can be saved, not a {name}; add ifr_jax.backbones.register_network to it."
        )
    remedy = "make it a subclass of Backbone, whose Architecture holds all its settings, with every array a Variable"
    try:
        tensors = to_tensors(backbone.network)
        rebuilt = build(restore_checkpoint(tensors, describe_backbone(backbone)))
    except (InputError, TypeError) as error:
        raise InputError(f"This {name} would not load again ({first_line(error)}); {remedy}.") from error
    if outputs_program(rebuilt) != outputs_program(backbone):
        raise InputError(f"This {name} would load as another network than it is; {remedy}.")
    return tensors


def weights_hash(backbone: Backbone) -> str:
    """Returns a hash of the weights, which is the same in every file format."""
    return digest(to_tensors(backbone.network))


def outputs_program(backbone: Backbone) -> str:
    """Returns a hash of the network's computation, whatever its weights."""
    return program_hash(Backbone.outputs, backbone, backbone.output_shapes().images)


def program_hash(function: Any, *arguments: Any) -> str:
    """Returns a hash of a function's lowered program, which changes whenever its computation does."""
    # Without its unused arguments, a program that reads one input would look like one that reads another.
    program = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    return hashlib.sha256(program.encode()).hexdigest()[:_HASH_LENGTH]


def _restore_architecture(description: Mapping[str, Any]) -> Architecture:
    if description.get("module") not in NETWORKS:
        raise InputError(
            f"No network {description.get('module')!r} is registered; import the file that defines it (on the "
            "command line, with --import), or upgrade ifr_jax."
        )
    architecture = restore(NETWORKS[description["module"]].architecture, description["architecture"])
    if not isinstance(architecture, JointArchitecture):
        return architecture
    members = (Member(own["module"], _restore_architecture(own)) for own in description["architecture"]["members"])
    return dataclasses.replace(architecture, members=tuple(members))


def _restore_facts(description: Mapping[str, Any]) -> Facts:
    facts = {field.name: description[field.name] for field in setting_fields(Facts) if field.name in description}
    if "members" not in description:
        return restore(Facts, facts)
    whole = restore(JointFacts, facts | {"preprocessing": None})  # It follows from the members'.
    return whole.with_members([_restore_facts(member) for member in description["members"]])


def _without_head(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_HEAD}:")}
