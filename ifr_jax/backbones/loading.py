"""Loads a backbone from a short name, a Hub id or a path."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from ifr_jax.backbones import hub
from ifr_jax.backbones.checkpoints import TensorMismatchError
from ifr_jax.backbones.contract import Backbone, Checkpoint, in_evaluation_mode, wrap
from ifr_jax.backbones.families import check_config, read_checkpoint, supported
from ifr_jax.backbones.hub import MERGING, MIN_MERGED_SIZE, QUICK, ROUNDED, SHORT_NAMES, WHOLE_FRAME, weights_in
from ifr_jax.backbones.joint import join, split_name
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import build
from ifr_jax.backbones.saving import holds_converted, read_converted
from ifr_jax.errors import InputError, check_choice
from ifr_jax.runtime.precision import has_bfloat16_products
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, is_remote, local_path

DEFAULT_BACKBONE = SHORT_NAMES["fast"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".bin", ".ckpt", ".json")
_EXAMPLES = f"one of fast, accurate, best, or a Hub id such as {DEFAULT_BACKBONE}"


def load_backbone(
    name: Location = DEFAULT_BACKBONE,
    *,
    image_size: int | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    pooling: str | None = None,
) -> Backbone:
    """Loads a frozen network, with the preprocessing that its weights expect.

    `ifr_jax.backbones` lists the families that load, and how each is preprocessed.

    Args:
        name: "fast", "accurate" or "best"; a Hub id, which may end in `@revision`; a safetensors file, a PyTorch
            checkpoint, a model's folder, or a folder written by `ifr convert`. A path may be in a bucket. Names joined
            by `+` are used together, and the other arguments then apply to each. A short name may end in a form,
            as in "accurate:quick".
        image_size: Replaces the backbone's own, and scales the resizing and the crop together.
        preprocessing: Other fields of `Preprocessing` to replace, by name.
        pooling: What methods that pool will read: the network's own "embedding", or the "mean" of its maps. By default
            it is the former, unless `ifr train` trained the weights with the latter.

    Returns:
        A Flax NNX module from normalised images [N, size, size, 3] to maps [N, H, W, C].

    Raises:
        ValueError: If the weights cannot be found or read, are not exactly those of a supported architecture, or cannot
            take this image size.

    Examples:
        >>> from PIL import Image
        >>> import ifr_jax
        >>> backbone = ifr_jax.load_backbone("fast")
        >>> pixels = backbone.preprocessing.resize(Image.new("RGB", (640, 480), "teal"))
        >>> backbone(backbone.preprocessing.normalise(pixels[None])).shape
        (1, 6, 6, 512)
    """
    if len(parts := split_name(name)) > 1:
        members = []
        for part in parts:
            try:
                members.append(load_backbone(part, image_size=image_size, preprocessing=preprocessing, pooling=pooling))
            except InputError as error:
                raise InputError(f"Cannot use {part}, a member of {name}. {error}") from error
        return join(members)

    changes: dict[str, Any] = dict(preprocessing or {}) | ({} if image_size is None else {"image_size": image_size})
    for field in changes:
        check_choice("field of preprocessing", field, (known.name for known in dataclasses.fields(Preprocessing)))
    if is_short_name(name):
        changes = WHOLE_FRAME | changes
    with find_weights(name) as path:
        tensors, architecture, facts = read_converted(path) if path.is_dir() else read_checkpoint(path)
        tensors = dict(tensors)  # Reads them, while any local copy of the file is still there.
    facts = facts.with_choices(changes, pooling)
    if is_short_name(name) and str(name).endswith((QUICK, ROUNDED)) and isinstance(architecture, ViTArchitecture):
        merging: Any = MERGING.get(str(name), {}) if facts.preprocessing.image_size >= MIN_MERGED_SIZE else {}
        architecture = dataclasses.replace(architecture, **merging, rounds_products=has_bfloat16_products())
    try:
        return build(Checkpoint(tensors, architecture, facts))
    except TensorMismatchError as error:
        raise InputError(f"The weights in {name} do not fit a {architecture}. {error}. {supported()}") from None


def as_backbone(
    backbone: Location | nnx.Module,
    image_size: int | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    pooling: str | None = None,
) -> Backbone:
    """Loads a backbone that is given by name, and wraps a user's plain module. The user's object is not changed."""
    if isinstance(backbone, str | os.PathLike):
        return load_backbone(backbone, image_size=image_size, preprocessing=preprocessing, pooling=pooling)
    if image_size is not None or preprocessing:
        raise InputError("A loaded backbone has its own image_size and preprocessing; pass them to load_backbone.")
    return in_evaluation_mode(wrap(backbone)).with_pooling(pooling)


def quick_name(backbone: Any) -> Any:
    """Returns the name of the form that a classifier takes by default, if there is one; and otherwise the backbone."""
    return backbone + ROUNDED if is_short_name(backbone) and backbone + ROUNDED in SHORT_NAMES else backbone


def is_short_name(name: Location) -> bool:
    """Tells whether this is "fast", "accurate" or "best", in any form, and no local backbone has that path."""
    if not (isinstance(name, str) and name in SHORT_NAMES):
        return False
    path = Path(name)
    return not (path.is_file() or weights_in(path) or holds_converted(path))


@contextlib.contextmanager
def find_weights(name: Location, also: Sequence[str] = ()) -> Iterator[Path]:
    """Yields the weights file of any name, or the folder of a backbone that this library wrote.

    Read it within the block, since the copy of what is in a bucket is then removed.

    Args:
        name: As for `load_backbone`.
        also: More files to fetch beside a Hub model's weights, from the same commit, if it has them.
    """
    if not is_remote(name):
        yield _find_local_or_download(SHORT_NAMES[str(name)] if is_short_name(name) else name, also)
        return
    with files.local_copy(name) as copy:
        try:
            yield _find_local_or_download(copy, also)
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(name))) from error


def _find_local_or_download(name: Location, also: Sequence[str]) -> Path:
    if not str(name):
        raise InputError(f"No backbone was given; use a path, {_EXAMPLES}.")
    path = local_path(name)
    if path.exists():
        hub.refuse_adapter(path.parent if path.name in hub.WEIGHTS else path)
        return next(iter(weights_in(path)), path)
    if isinstance(name, str) and _HUB_ID.fullmatch(name) and not name.endswith(_WEIGHT_SUFFIXES):
        return hub.download(name, functools.partial(check_config, source=name), also)
    raise InputError(f"Backbone {name} does not exist; check the path, or use {_EXAMPLES}.")
