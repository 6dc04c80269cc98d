"""Keeps the names that users chose as text."""

import re
from collections.abc import Callable

_FORMULA = re.compile(r"(?!-[0-9]+\Z)[=+@\t\r-]")


def spelled_out(text: str, can_show: Callable[[str], bool] = lambda character: True) -> str:
    """Writes control characters, and any others that cannot be shown, as Python escapes."""
    return "".join(c if c.isprintable() and can_show(c) else c.encode("unicode_escape").decode() for c in text)


def as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if is_formula else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
