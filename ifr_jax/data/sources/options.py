"""What the user asks of a source: the options after its path, as in `labels.csv@label_column=breed`, and the split."""

import collections
import os
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ifr_jax.data.dataset import SPLIT_NAMES
from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, as_path

LIST_OPTIONS = ("encoding", "path_column", "label_column", "spelling")
INNERMOST = "last"  # The class depth at which each innermost folder is a class.

SPLITS = {name: split for split, names in SPLIT_NAMES.items() for name in names}
"""From each usual name to its split."""

_LAST_OPTION = re.compile(r"(?P<rest>.+)@(?P<name>[a-z_-]+)=(?P<value>.*)", re.DOTALL)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLER = r"(?:meta|images?|imgs?|photos|pictures|files|data|set|split|labels?|list|v)*"
_SPLIT_WORD = re.compile(f"{_FILLER}({'|'.join(SPLITS)}){_FILLER}")


class SourceOptions(NamedTuple):
    """How to read a source, where that is not plain from the source itself."""

    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    class_depth: int | str | None = None
    spelling: str | None = None
    preset: str | None = None
    rotations: str | None = None
    jpeg: str | None = None

    @classmethod
    def among(cls, flags: object) -> "SourceOptions":
        """Collects the options from parsed command-line flags, which have the same names."""
        return cls(*(getattr(flags, name, None) for name in cls._fields))

    @property
    def suffix(self) -> str:
        return "".join(f"@{name}={value}" for name, value in self._asdict().items() if value is not None)

    def refuse_all_but(self, allowed: tuple[str, ...], source: str, kind: str) -> None:
        """Refuses an option that would have no effect on this kind of source."""
        for name, value in self._asdict().items():
            if value is not None and name not in allowed:
                raise InputError(f"{source} is read as {kind}, to which {name} does not apply; leave that option out.")


def split_options(source: Location) -> tuple[str, SourceOptions]:
    """Separates `path@name=value...` into the path and its options. A path that exists is never separated.

    The last of a repeated option counts.
    """
    location, values = os.fspath(source), dict[str, Any]()
    while (match := _LAST_OPTION.fullmatch(location)) and not _exists(location):
        location, name, value = match.groups()
        if name not in SourceOptions._fields and not _exists(location):
            location = match[0]  # It is more likely a mistyped path, which has a message of its own.
            break
        check_choice(f"option of {location}:", name, SourceOptions._fields)
        if not value:
            raise InputError(f"The option {name} of {location} has no value; give one after the =.")
        values.setdefault(name, value)
    check_choice("spelling", values.get("spelling", "exact"), ("exact", "loose"))
    if (depth := values.get("class_depth", INNERMOST)) != INNERMOST:
        values["class_depth"] = int(depth) if re.fullmatch(r"-?[0-9]{1,9}", depth) else depth
        check_integer("class_depth", values["class_depth"], minimum=1)
    return location, SourceOptions(**values)


def without_options(source: Location) -> str:
    """Returns the path or name that a source starts with."""
    return split_options(source)[0]


def option_hint(name: str, value: object) -> str:
    """Returns how to give an option, both after a path and as a flag, for use in a message."""
    return f"@{name}={value} after the path (or ifr fit --{name.replace('_', '-')} {value})"


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Maps each of these names that denotes a split to "train", "valid" or "test", and leaves out the others.

    `train` and `train_images` always do. `cars_train` and `train2017` do only beside a matching name such as
    `cars_test`, so that `bullet_train`, or `test1` and `test2`, can be classes.
    """
    parsed = {name: found for name in names if (found := _parse_split_name(name))}
    splits_with = collections.defaultdict(set)
    for split, rest in parsed.values():
        splits_with[rest].add(split)
    return {
        name: split
        for name, (split, rest) in parsed.items()
        if len(splits_with[rest]) > 1 or not (rest or re.search("[0-9]", name))
    }


def choose_split(found: Collection[str], wanted: str, source: str, remedy: str) -> str:
    """Returns the wanted split if it was found. Otherwise a sole split stands in for it, but never for training."""
    if wanted in found:
        return wanted
    if len(found) > 1 or wanted == "train":
        raise InputError(f"{source} has no {wanted} split, only {' and '.join(sorted(found))}; {remedy}.")
    return next(iter(found))


def _exists(location: str) -> bool:
    path = as_path(location)
    try:
        return files.is_file(path) or files.is_folder(path)
    except OSError:  # Opening it will say why.
        return False


def _parse_split_name(name: str) -> tuple[str, tuple[str, ...]] | None:
    """Returns the split in a name and its other meaningful words: `cars_train_set` gives ("train", ("cars",))."""
    words = [word.lower() for word in _WORD.findall(name)]
    matches = {word: match for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    if len(matches) != 1:
        return None
    ((split_word, match),) = matches.items()
    return SPLITS[match[1]], tuple(word for word in words if word != split_word and not re.fullmatch(_FILLER, word))
