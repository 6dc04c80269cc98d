"""The options that may follow a source's path, as in `labels.csv@encoding=shift_jis@label_column=breed`.

Which names of folders, lists and cells stand for a split.

From the bytes of a user's text file to its text.
"""

import codecs
import collections
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ifr_jax.data.dataset import SPLIT_NAMES
from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, as_path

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


SPLITS = {name: split for split, names in SPLIT_NAMES.items() for name in names}
"""From each usual name to its split."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLER = r"(?:meta|images?|imgs?|photos|pictures|files|data|set|split|labels?|list|v)*"
_SPLIT_WORD = re.compile(f"{_FILLER}({'|'.join(SPLITS)}){_FILLER}")

_log = logging.getLogger(__name__)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each name that stands for one.

    `train` and `train_images` do. `cars_train` and `train2017` do only beside the like for another split, so that
    `bullet_train`, or `test1` and `test2`, can be classes.
    """
    parsed = {name: found for name in names if (found := _parse(name))}
    splits_with = collections.defaultdict(set)
    for split, rest in parsed.values():
        splits_with[rest].add(split)
    return {
        name: split
        for name, (split, rest) in parsed.items()
        if len(splits_with[rest]) > 1 or not (rest or re.search("[0-9]", name))
    }


def choose_split(found: Collection[str], wanted: str, source: str, remedy: str) -> str:
    """Returns the split to read. Where only one has labels, it may stand in for another, but is never trained on."""
    if wanted in found:
        return wanted
    if len(found) > 1 or wanted == "train":
        raise InputError(f"{source} has no {wanted} split, only {' and '.join(sorted(found))}; {remedy}.")
    (only,) = found
    _log.warning("%s has labels only for the %s split, which is read in place of %s.", source, only, wanted)
    return only


def _parse(name: str) -> tuple[str, tuple[str, ...]] | None:
    """Returns the split that one of a name's words stands for, and the other words that say anything."""
    words = [word.lower() for word in _WORD.findall(name)]
    matches = {word: match for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    if len(matches) != 1:
        return None
    ((split_word, match),) = matches.items()
    return SPLITS[match[1]], tuple(word for word in words if word != split_word and not re.fullmatch(_FILLER, word))


_UTF_8, _WINDOWS_1252 = "utf-8", "windows-1252"
# Any bytes are valid Latin-1, so with it last, Beautiful Soup never goes on to a statistical guess.
_ANY_BYTES = "latin-1"
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BYTE_ORDER_MARK = "\ufeff"
_REMEDY = f"save it as CSV UTF-8, or name its encoding, as with {option_hint('encoding', 'shift_jis')}"
_EXAMPLE_LENGTH = 80


def read_text(path: Location, encoding: str | None = None, *, quiet: bool = False) -> str:
    """Returns a file's text, with its accents composed.

    Args:
        path: The file.
        encoding: Any name that Python knows. By default a byte-order mark decides; without one the file is
            UTF-8 if it can be, and else Windows-1252, with a warning.
        quiet: Leaves out that warning, for a file that may turn out not to be used.
    """
    data = files.read_or_refuse(path)
    if data.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV.")
    if data in _EMPTY_FILES:  # Beautiful Soup would log that it could not decode these.
        return ""
    text = _decode_unnamed(data, path, quiet) if encoding is None else _decode_named(data, path, encoding)
    return compose_accents(text)


def compose_accents(name: str) -> str:
    """Joins each letter with its accents, which macOS stores apart."""
    return unicodedata.normalize("NFC", name)


def _decode_unnamed(data: bytes, path: Location, quiet: bool) -> str:
    from bs4.dammit import UnicodeDammit

    result = UnicodeDammit(data, user_encodings=[_UTF_8, _WINDOWS_1252, _ANY_BYTES])
    text, used, marked = result.unicode_markup, result.original_encoding, result.detector.sniffed_encoding
    if marked and used != marked:
        raise InputError(f"{path} is marked as {marked}, but is damaged or mixes encodings; save it as CSV UTF-8.")
    if text is None or used == _ANY_BYTES:
        raise InputError(f"{path} is in an unknown encoding; {_REMEDY}.")
    if used == _WINDOWS_1252 and not quiet:
        example = next(line for line in text.splitlines() if not line.isascii())[:_EXAMPLE_LENGTH]
        _log.warning(
            "%s is not UTF-8, so it is read as Windows-1252: %r. If that is wrong, %s.", path, example, _REMEDY
        )
    return text


def _decode_named(data: bytes, path: Location, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix(_BYTE_ORDER_MARK)
    except LookupError as error:
        raise InputError(
            f"Unknown encoding {encoding!r} for {path}; give a name such as shift_jis, gbk or cp1251."
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {encoding}; name another encoding, or save it as CSV UTF-8.") from error
