"""A backbone as every format stores it: its tensors, and a description of the rest."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax

from ifr_jax.backbones.contract import Architecture, Backbone, Checkpoint, Facts
from ifr_jax.backbones.models.joint import Joint, JointArchitecture, JointFacts, Member
from ifr_jax.backbones.networks import NETWORKS, build
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.errors import InputError, first_line
from ifr_jax.fields import setting_fields
from ifr_jax.storage.arrays import Tensors, digest
from ifr_jax.storage.descriptions import complete, describe, restore

_HASH_LENGTH = 16


def describe_network(backbone: Backbone) -> dict[str, Any]:
    """Returns the name of the network's class, and the fields of its architecture."""
    return {"module": type(backbone.network).__name__, "architecture": describe(backbone.architecture)}


def complete_network(description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `describe_network` once gave as it would give it now, if the class is registered."""
    if description["module"] not in NETWORKS:
        return dict(description)
    architecture = complete(NETWORKS[description["module"]].architecture, description["architecture"])
    if description["module"] == Joint.__name__:
        architecture["members"] = [complete_network(member) for member in architecture["members"]]
    return {**description, "architecture": architecture}


def describe_backbone(backbone: Backbone) -> dict[str, Any]:
    """Returns all that there is to a backbone besides its tensors."""
    return describe_network(backbone) | describe(backbone.facts)


def restore_checkpoint(tensors: Tensors, description: Mapping[str, Any]) -> Checkpoint:
    """Undoes `describe_backbone`."""
    try:
        return Checkpoint(tensors, _restore_architecture(description), _restore_facts(description))
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The description of a {description['module']} is incomplete ({first_line(error)})."
        ) from error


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


def weights_hash(backbone: Backbone) -> str:
    """Returns a hash of the weights, which is the same in every file format."""
    return digest(to_tensors(backbone.network))


def program_hash(function: Any, *arguments: Any) -> str:
    """Returns a hash of what a function compiles to, which tells apart code that does different things."""
    # Without its unused arguments, a program that reads one input would look like one that reads another.
    program = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    return hashlib.sha256(program.encode()).hexdigest()[:_HASH_LENGTH]


def storable_tensors(backbone: Backbone) -> Tensors:
    """Returns a backbone's tensors, or refuses one that would not come back from them and its description as it is."""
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


def outputs_program(backbone: Backbone) -> str:
    """Returns a hash of what the network does with its weights."""
    return program_hash(Backbone.outputs, backbone, backbone.output_shapes().images)
