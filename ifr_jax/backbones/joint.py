"""Several backbones used as one, as in `accurate+best`. Each sees the image through its own preprocessing."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ifr_jax.backbones.contract import Architecture, Backbone, Facts
from ifr_jax.backbones.preprocessing import Inputs, JointPreprocessing
from ifr_jax.backbones.registry import create, register_network
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.prototypes import MIN_SQUARED_LENGTH
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, is_remote, local_path, scheme_of
from ifr_jax.storage.privacy import shareable

PLUS = "+"
_UNKNOWN_LICENCE = "unknown"


@dataclasses.dataclass(frozen=True)
class Member:
    """One network of a joint backbone: the name of its class, and its architecture."""

    module: str
    architecture: Architecture


@dataclasses.dataclass(frozen=True)
class JointArchitecture(Architecture):
    """The members, in the order named."""

    members: tuple[Member, ...]

    @property
    def holds_only_weights(self) -> bool:
        return all(member.architecture.holds_only_weights for member in self.members)

    def exact(self) -> Self:
        members = (Member(member.module, member.architecture.exact()) for member in self.members)
        return dataclasses.replace(self, members=tuple(members))

    def __str__(self) -> str:
        return " + ".join(str(member.architecture).partition(" with ")[0] for member in self.members)


@dataclasses.dataclass(frozen=True)
class JointFacts(Facts):
    """Each member's facts, and what follows from them. The `pooling` is "mean" if that is every member's."""

    members: tuple[Facts, ...] = ()

    @classmethod
    def of(cls, members: Sequence[Facts]) -> Self:
        """Combines the members' facts. No member's temperature suits the joined maps, so there is none."""
        preprocessing: Any = JointPreprocessing(tuple(member.preprocessing for member in members))
        licences = " + ".join(member.licence or _UNKNOWN_LICENCE for member in members)
        return cls(
            preprocessing,
            saw_imagenet=max((member.saw_imagenet for member in members), key=[False, None, True].index),
            licence=licences if any(member.licence for member in members) else None,
            pooling="mean" if all(member.pooling == "mean" for member in members) else "embedding",
            members=tuple(members),
        )

    def with_members(self, members: Sequence[Facts]) -> Self:
        """Recombines the facts from new members, but keeps `saw_imagenet` and `temperature`."""
        return dataclasses.replace(self.of(members), saw_imagenet=self.saw_imagenet, temperature=self.temperature)

    def with_choices(self, preprocessing: Mapping[str, Any], pooling: str | None) -> Self:
        return self.with_members([member.with_choices(preprocessing, pooling) for member in self.members])


@register_network(JointArchitecture)
class Joint(Backbone):
    """Runs each member on its own input. The images are a tuple, with an array for each.

    The maps are the members', on the coarsest of their grids and side by side. The pooled vectors are likewise
    the members', each of unit length. There are no stages but those in `Outputs.members`.
    """

    architecture: JointArchitecture

    def __init__(
        self, architecture: JointArchitecture, preprocessing: Any, *, rngs: Any = None, loaded: Sequence[Backbone] = ()
    ) -> None:
        """The members start at random, unless they are `loaded`."""
        parts = zip(architecture.members, preprocessing.members, strict=True)
        members = loaded or [create(member.architecture, own, rngs.params()) for member, own in parts]
        self.architecture, self.members = architecture, nnx.List(members)
        self.facts = JointFacts.of([member.facts for member in members])

    def _check_images(self, images: Inputs) -> None:
        self.preprocessing.check_one_for_each(images, "normalised images [N, size, size, 3]")

    def _outputs(self, images: Inputs) -> Outputs:
        members = tuple(member.outputs(own) for member, own in zip(self.members, images, strict=True))
        return Outputs(_side_by_side([member.maps for member in members]), members=members)

    def for_device(self, image_size: int) -> Self:
        """Each member takes its quickest form for its own size."""
        quick = nnx.clone(self)
        quick.members = nnx.List([member.for_device(member.preprocessing.image_size) for member in self.members])
        return quick

    def exact(self, image_size: int | None = None) -> Any:
        return join([member.exact(image_size) for member in self.members])

    def enlarged(self, factor: float, most: int) -> Backbone:
        return self.members[0].enlarged(factor, most)

    def _adopt(self, facts: Any) -> None:
        self.facts = facts
        for member, own in zip(self.members, facts.members, strict=True):
            member._adopt(own)


def join(backbones: Sequence[Backbone]) -> Joint:
    """Returns a joint backbone that shares these backbones' weights. Any that is itself joint adds its members."""
    members = [member for given in backbones for member in (given.members if isinstance(given, Joint) else [given])]
    architecture = JointArchitecture(tuple(Member(type(own.network).__name__, own.architecture) for own in members))
    preprocessing = JointPreprocessing(tuple(member.preprocessing for member in members))
    return Joint(architecture, preprocessing, loaded=[nnx.clone(member) for member in members])


def split_name(name: Location, locate: Callable[[str], str] = str) -> Sequence[Location]:
    """Returns the backbones that a name joins, or the name alone. A path that exists keeps any `+` in it.

    Args:
        name: Only text is split.
        locate: Gives the place where a path would be.
    """
    if not isinstance(name, str) or PLUS not in name:
        return [name]
    pieces, parts = name.split(PLUS), []
    while pieces:
        longer = range(len(pieces), 1, -1)
        count = next((count for count in longer if _exists(PLUS.join(pieces[:count]), locate)), 1)
        parts.append(PLUS.join(pieces[:count]))
        pieces = pieces[count:]

    if "" in parts:
        raise InputError(f"Backbone {name} has an empty part; write a name on each side of a +, as in fast+accurate.")
    if repeated := [part for part in parts if parts.count(part) > 1]:
        raise InputError(f"Backbone {name} names {repeated[0]} more than once; name each member once.")
    return parts


def shareable_name(name: Location) -> str:
    """Returns a backbone's name, joint or not, as results record it: with no folder of the user's."""
    return PLUS.join(map(shareable, split_name(name)))


def check_trainable(backbone: Backbone) -> None:
    """Refuses a joint backbone, since training augments and embeds one array of pixels."""
    if isinstance(backbone, Joint):
        raise InputError("A joint backbone cannot be trained; train each of its members alone, and then join them.")
    if not backbone.is_exact:
        raise InputError("A backbone's quick form cannot be trained; leave out its :quick.")


def _side_by_side(maps: Sequence[Float[Array, "N _h _w _c"]]) -> Float[Array, "N H W C"]:
    """Resizes the members' maps to the coarsest grid, and concatenates their channels.

    Each is scaled so that all contribute equally to an image's sum of squares, and the mean square is 1.
    """
    grid = min((own.shape[1:3] for own in maps), key=math.prod)
    share = sum(own.shape[-1] for own in maps) / len(maps)

    def fitted(own: Float[Array, "N h w c"]) -> Float[Array, "N H W c"]:
        resized = jax.image.resize(own, (len(own), *grid, own.shape[-1]), "linear")
        squared_length = jnp.sum(resized**2, axis=-1, keepdims=True).mean(axis=(1, 2), keepdims=True)
        return resized * jax.lax.rsqrt(jnp.maximum(squared_length / share, MIN_SQUARED_LENGTH))

    return jnp.concatenate([fitted(own) for own in maps], axis=-1)


def _exists(path: str, locate: Callable[[str], str]) -> bool:
    if PLUS in (scheme_of(path) or ""):  # As in fast+gs://bucket/weights.
        return False
    path = locate(path)
    return files.is_file(path) or files.is_folder(path) if is_remote(path) else os.path.exists(local_path(path))
