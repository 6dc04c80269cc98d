"""The options that may follow a source's path, as in `labels.csv@encoding=shift_jis@label_column=breed`."""

import os
import re
from typing import NamedTuple

from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path

_LAST_OPTION = re.compile(r"(?P<rest>.+)@(?P<name>[a-z_-]+)=(?P<value>.*)", re.DOTALL)


class SourceOptions(NamedTuple):
    """How to read a source, where that is not plain from the source itself."""

    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None

    @classmethod
    def among(cls, flags: object) -> "SourceOptions":
        """Takes each option from the attribute of its name."""
        return cls(*(getattr(flags, name) for name in cls._fields))

    @property
    def suffix(self) -> str:
        return "".join(f"@{name}={value}" for name, value in self._asdict().items() if value is not None)

    def refuse_all_but(self, allowed: tuple[str, ...], source: str, kind: str) -> None:
        """Refuses an option that would have no effect on this kind of source."""
        for name, value in self._asdict().items():
            if value is not None and name not in allowed:
                raise InputError(f"{source} is read as {kind}, to which {name} does not apply; leave that option out.")


LIST_OPTIONS = ("encoding", "path_column", "label_column")


def split_options(source: Location) -> tuple[str, SourceOptions]:
    """Parts a source from its options. The last of a repeated option counts, and a path that exists has none."""
    location, values = os.fspath(source), dict[str, str]()
    while (match := _LAST_OPTION.fullmatch(location)) and not _exists(location):
        location, name, value = match.groups()
        if name not in SourceOptions._fields and not _exists(location):
            location = match[0]  # It is more likely a mistyped path, which has a message of its own.
            break
        check_choice(f"option of {location}:", name, SourceOptions._fields)
        if not value:
            raise InputError(f"The option {name} of {location} has no value; give one after the =.")
        values.setdefault(name, value)
    depth = values.pop("class_depth", None)
    return location, SourceOptions(**values, class_depth=None if depth is None else _parse_depth(depth))


def without_options(source: Location) -> str:
    """Returns the path or name that a source starts with."""
    return split_options(source)[0]


def option_hint(name: str, value: object) -> str:
    """Spells an option in both its forms, for a message."""
    return f"@{name}={value} after the path (or ifr fit --{name.replace('_', '-')} {value})"


def _exists(location: str) -> bool:
    path = as_path(location)
    try:
        return files.is_file(path) or files.is_folder(path)
    except OSError:  # Opening it will say why.
        return False


def _parse_depth(text: str) -> int:
    check_integer("class_depth", int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text, minimum=1)
    return int(text)
