"""From the bytes of a user's text file to its text."""

import codecs
import logging
import unicodedata

from ifr_jax.data.sources.source_options import option_hint
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location

_UTF_8, _WINDOWS_1252 = "utf-8", "windows-1252"
# Any bytes are valid Latin-1, so with it last, Beautiful Soup never goes on to a statistical guess.
_ANY_BYTES = "latin-1"
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BYTE_ORDER_MARK = "\ufeff"
_REMEDY = f"save it as CSV UTF-8, or name its encoding, as with {option_hint('encoding', 'shift_jis')}"
_EXAMPLE_LENGTH = 80

_log = logging.getLogger(__name__)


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
