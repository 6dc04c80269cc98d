"""Keeps the names that users chose as text."""

import csv
import io
import re
from collections.abc import Callable, Iterable

_FORMULA = re.compile(r"(?!-[0-9]+\Z)[=+@\t\r-]")
_OTHER_SEPARATORS = re.compile(r"[\r\t;]")  # A spreadsheet may split at these too, and a formula start after one.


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
