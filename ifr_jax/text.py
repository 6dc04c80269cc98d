"""The names that users chose: when two are the same, and how they stay text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable

_FORMULA = re.compile(r"(?!-[0-9]+\Z)[=+@\t\r-]")
_OTHER_SEPARATORS = re.compile(r"[\r\t;]")  # A spreadsheet may split at these too, and a formula start after one.
_ZERO_FRACTION = re.compile(r"(-?[0-9]+)([.,](00?|0{4,})|([.,]0+)?[eE]\+0+)")  # Three zeros may be thousands.
_INVISIBLE = "Cf"  # Unicode's category of zero-width spaces, soft hyphens and marks of direction.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # ASCII, as East Asian keyboards type it.


def label_key(label: str) -> str:
    """Returns the same key for all spellings of one class.

    Spellings may differ in case, spacing, invisible characters and Unicode form, or as `1.0` and `1` do. A single
    letter keeps its case, since `a` and `A` are two classes of an alphabet, and `007` is not `7`.
    """
    visible = "".join(character for character in from_text(label) if unicodedata.category(character) != _INVISIBLE)
    text = " ".join(unicodedata.normalize("NFC", visible).translate(_FULL_WIDTH).split())
    if whole := _ZERO_FRACTION.fullmatch(text):
        return whole[1]
    return text if len(text) == 1 else text.lower()


def spelled_out(text: str, can_show: Callable[[str], bool] = lambda character: True) -> str:
    """Writes control characters, and any others that cannot be shown, as Python escapes."""
    return "".join(c if c.isprintable() and can_show(c) else c.encode("unicode_escape").decode() for c in text)


def as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if is_formula else cell


def csv_line(row: Iterable[object]) -> str:
    """Returns one row of a CSV file, in which every name stays text."""
    cells, line = list(map(as_text, row)), io.StringIO()
    may_split = _OTHER_SEPARATORS.search("".join(map(str, cells)))
    csv.writer(line, lineterminator="\n", quoting=csv.QUOTE_ALL if may_split else csv.QUOTE_MINIMAL).writerow(cells)
    return line.getvalue()


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
