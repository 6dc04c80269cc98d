"""Recognises other libraries' weights files. A family is the files that one function turns into a `Checkpoint`."""

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.backbones.checkpoints import ReadTensor, read_weights
from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.hub import CONFIG, MERGE_ADAPTER, WEIGHTS, read_json
from ifr_jax.backbones.hub import shards_of as shards_of
from ifr_jax.errors import InputError, first_few
from ifr_jax.errors import first_line as first_line
from ifr_jax.storage.arrays import Tensors
from ifr_jax.storage.arrays import to_numpy as to_numpy

_HEADS = ("fc.", "cls_fn.", "head.", "classifier.", "pooler.")
_LORA = re.compile(r"(^|[._])lora[._]", re.IGNORECASE)
_USUAL_PREFIX = "backbone."

_log = logging.getLogger(__name__)


class Weights(NamedTuple):
    """A weights file from another library, as a family's reader is given it.

    Attributes:
        path: Where the file is.
        tensors: They are float32, and each is read when it is looked up. Any classifier is left out, and so are the
            prefixes of wrappers, such as `module.` and `backbone.`.
        config: The content of the `config.json` beside it; empty if there is none.
        extras: All that a PyTorch checkpoint holds, with stand-ins for objects of other classes; empty for safetensors.
        heads: The tensors that were taken for a classifier's, for a family that keeps a pooling layer there.

    Examples:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from ifr_jax import backbones
        >>> tensors = {"conv.weight": np.zeros((16, 3, 8, 8))}
        >>> weights = backbones.Weights(Path("model.safetensors"), tensors, config={"size": 32}, extras={}, heads={})
        >>> len(weights.tensors["conv.weight"]), weights.config["size"]
        (16, 32)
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

    def marks(self, tensor_name: str) -> bool:
        return self.tensor is not None and bool(re.fullmatch(self.tensor, tensor_name))


FAMILIES: dict[str, Family] = {}
"""By their descriptions. Where several match a file, the last to be registered reads it."""


def register_family(
    description: str, *, config: Mapping[str, str] | None = None, tensor: str | None = None
) -> Callable[[Reader], Reader]:
    """Returns a decorator for a function from `Weights` to a `Checkpoint`, which `load_backbone` will then use.

    A config decides before any tensor does. Where several families match a file, the last to be registered reads it.

    Args:
        description: What the list of supported families calls this one.
        config: Keys of `config.json`, each with a regular expression that its value matches in this family.
        tensor: A regular expression for a tensor's name that marks the family, where no config says what a file is. It
            also finds the network under a wrapper's prefix.

    Examples:
        >>> from ifr_jax import Preprocessing, backbones
        >>> class PatchesArchitecture(backbones.Architecture): ...
        >>> @backbones.register_family("Patches", config={"model_type": "patches"})
        ... def read_patches(weights):
        ...     facts = backbones.Facts(Preprocessing(weights.config["size"]))
        ...     return backbones.Checkpoint(weights.tensors, PatchesArchitecture(), facts)
    """

    def add(read: Reader) -> Reader:
        FAMILIES[description] = Family(read, config or {}, tensor)
        return read

    return add


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a weights file by the family that its config names, or else by the one that its tensors suggest."""
    weights = open_weights(path)
    for family in reversed(FAMILIES.values()):
        if family.matches_config(weights.config):
            return family.read(weights)
    for family in reversed(FAMILIES.values()):
        if any(map(family.marks, weights.tensors)):
            checkpoint = family.read(weights)
            assumed = checkpoint.architecture, checkpoint.facts.preprocessing
            _log.info("No %s says what %s is. From its tensors it is taken for a %s, with %s.", CONFIG, path, *assumed)
            return checkpoint
    check_config(weights.config, path.parent)
    raise unknown_architecture(weights)


def open_weights(path: Path) -> Weights:
    """Opens a weights file with its config, drops any wrapper's prefix, and sets the classifier's tensors apart."""
    readers, extras = read_weights(path)
    if adapters := [name for name in readers if _LORA.search(name)]:
        raise InputError(f"{path} holds a LoRA adapter's tensors, such as {adapters[0]}; {MERGE_ADAPTER}.")
    config = _config_of(path, readers)
    if len(prefixes := _prefixes(readers, config)) == 1:
        readers = _strip_prefix(prefixes[0], readers, path)
    heads = {name: read for name, read in readers.items() if name.startswith(_HEADS)}
    tensors = {name: read for name, read in readers.items() if name not in heads}
    return Weights(path, _LazyTensors(tensors), config, extras, _LazyTensors(heads))


def check_config(config: Mapping[str, Any], source: object) -> None:
    """Refuses the config of a `transformers` model that no family reads."""
    if "model_type" in config and not any(family.matches_config(config) for family in FAMILIES.values()):
        raise InputError(f"{source} is a model of type {config['model_type']!r}, which cannot load. {supported()}")


def supported() -> str:
    """Returns a sentence that lists the families."""
    return f"Supported: {'; '.join(FAMILIES)}."


def unknown_architecture(weights: Weights) -> InputError:
    """Returns the error for a file that no family reads, which says what it holds."""
    found = [f"Its tensors are {first_few(weights.tensors) or 'only those of a classifier'}."]
    if "architecture" in weights.config:
        found.append(f"Its {CONFIG} names {weights.config['architecture']!r}.")
    if len(prefixes := _prefixes(weights.tensors, weights.config)) > 1:
        found.append(f"If it has a network under each of {first_few(prefixes)}, save one alone.")
    return InputError(" ".join([f"{weights.path} holds no known architecture.", *found, supported()]))


def _strip_prefix(prefix: str, readers: Mapping[str, ReadTensor], path: Path) -> dict[str, ReadTensor]:
    """Returns the tensors under the prefix, without it. Warns of any others that are not a classifier's."""
    outside = [name for name in readers if not name.startswith(prefix)]
    if unknown := [name for name in outside if not any(f".{head}" in f".{name}" for head in _HEADS)]:
        _log.warning("%s has a network under %r. These are left out: %s.", path, prefix, first_few(unknown))
    return {name.removeprefix(prefix): read for name, read in readers.items() if name.startswith(prefix)}


def _prefixes(names: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """Returns the shortest prefixes, such as `encoder.`, under which the tensors hold a network.

    A network is known by its family's marking tensor. If the config names a family, only that one counts.
    """
    families = [family for family in FAMILIES.values() if family.matches_config(config)] or FAMILIES.values()
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split), default=0)):
        marked = (parts for parts in split if any(family.marks(".".join(parts[depth:])) for family in families))
        if prefixes := {"".join(f"{part}." for part in parts[:depth]) for parts in marked}:
            return sorted(prefixes)
    return [_USUAL_PREFIX] if any(name.startswith(_USUAL_PREFIX) for name in names) else []


def _config_of(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Returns the `config.json` beside a weights file.

    Beside a file that lacks one of the Hub's names it may be another model's, so the tensors must then match it.
    """
    if path.name in WEIGHTS:
        return read_json(path.with_name(CONFIG))
    with contextlib.suppress(InputError):  # It may be another program's.
        config = read_json(path.with_name(CONFIG))
        for family in FAMILIES.values():
            if family.matches_config(config) and (family.tensor is None or _prefixes(names, config)):
                return config
    return {}


class _LazyTensors(Mapping[str, np.ndarray]):
    """Tensors that are read from their file, as float32, only when they are looked up."""

    def __init__(self, readers: Mapping[str, ReadTensor]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._readers[name]().astype(np.float32, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
