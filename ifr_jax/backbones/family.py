"""The families of weights files that load, and the choice of the one that a file belongs to."""

import contextlib
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ifr_jax.backbones.checkpoints import read_weights
from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.model_folder import CONFIG, WEIGHTS, read_json
from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors

_log = logging.getLogger(__name__)


class Weights(NamedTuple):
    """A weights file from another library.

    Attributes:
        tensors: In float32, each read when it is looked up. They are without any classifier,
            and without the prefixes `module.` and `backbone.`.
        config: The content of the `config.json` beside it; empty if there is none.
        extras: All that a PyTorch checkpoint holds; empty for safetensors.
        heads: The tensors that were taken for a classifier's, for a family that keeps a pooling layer there.
    """

    path: Path
    tensors: Tensors
    config: Mapping[str, Any]
    extras: Mapping[str, Any]
    heads: Tensors


Reader = Callable[[Weights], Checkpoint]


class Family(NamedTuple):
    """What `register_family` was given."""

    read: Reader
    config: Mapping[str, str]
    tensor: str | None

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        found = (re.fullmatch(pattern, str(config.get(key))) for key, pattern in self.config.items())
        return bool(self.config) and all(found)

    def matches_tensors(self, tensors: Tensors) -> bool:
        return self.tensor is not None and any(re.fullmatch(self.tensor, name) for name in tensors)


FAMILIES: dict[str, Family] = {}
"""By their descriptions. Where several match a file, the last to be registered reads it."""


def register_family(
    description: str, *, config: Mapping[str, str] | None = None, tensor: str | None = None
) -> Callable[[Reader], Reader]:
    """Returns a decorator for a function from `Weights` to a `Checkpoint`, which `load_backbone` will then use.

    Args:
        description: For the list of what is supported.
        config: Keys of `config.json`, each with a regular expression that its value matches in this family.
        tensor: A regular expression for a tensor's name that marks the family, where no config says what a file is.
    """

    def add(read: Reader) -> Reader:
        FAMILIES[description] = Family(read, config or {}, tensor)
        return read

    return add


def supported() -> str:
    """Returns a sentence that lists the families."""
    return f"Supported: {'; '.join(FAMILIES)}."


def check_config(config: Mapping[str, Any], source: object) -> None:
    """Refuses the config of a `transformers` model that no family reads."""
    if "model_type" in config and not any(family.matches_config(config) for family in FAMILIES.values()):
        raise InputError(f"{source} is a model of type {config['model_type']!r}, which cannot load. {supported()}")


def open_weights(path: Path) -> Weights:
    """Returns a file's tensors, with the config that describes them."""
    tensors, heads, extras = read_weights(path)
    return Weights(path, tensors, _config_of(path, tensors), extras, heads)


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a weights file by the family that its config names, or else by the one that its tensors suggest."""
    weights = open_weights(path)
    for family in reversed(FAMILIES.values()):
        if family.matches_config(weights.config):
            return family.read(weights)
    for family in reversed(FAMILIES.values()):
        if family.matches_tensors(weights.tensors):
            checkpoint = family.read(weights)
            assumed = checkpoint.architecture, checkpoint.facts.preprocessing
            _log.info("No %s says what %s is. From its tensors it is taken for a %s, with %s.", CONFIG, path, *assumed)
            return checkpoint
    check_config(weights.config, path.parent)
    raise InputError(f"{path} holds no known architecture. {supported()}")


def _config_of(path: Path, tensors: Tensors) -> dict[str, Any]:
    """Returns the config beside a file. Under a name that the Hub does not use, the tensors must bear it out."""
    if path.name in WEIGHTS:
        return read_json(path.with_name(CONFIG))
    with contextlib.suppress(InputError):  # It may be another program's.
        config = read_json(path.with_name(CONFIG))
        for family in FAMILIES.values():
            if family.matches_config(config) and (family.tensor is None or family.matches_tensors(tensors)):
                return config
    return {}
