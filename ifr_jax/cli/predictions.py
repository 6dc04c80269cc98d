"""Prints predictions, as CSV or JSON Lines."""

import io
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ifr_jax.text import csv_line

_DIGITS = 6


class Prediction(NamedTuple):
    """An image's likeliest labels with their probabilities, of which an unreadable image has none."""

    path: str
    best: list[tuple[Any, float]]
    familiarity: float | None
    is_refused: bool = False

    def shown(self, top_k: int) -> list[tuple[Any, float | None]]:
        """Returns so many pairs. A refused image keeps its probabilities, and has no labels."""
        pairs = [(None if self.is_refused else label, round(p, _DIGITS)) for label, p in self.best]
        return [*pairs, *[(None, None)] * (top_k - len(pairs))]

    @property
    def shown_familiarity(self) -> float | None:
        """Significant digits keep the order of the least familiar images."""
        return None if self.familiarity is None else float(f"{self.familiarity:.{_DIGITS}g}")


def print_in_utf8() -> None:
    """Makes a file or a pipe get the same bytes on every system."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def start_csv(top_k: int, with_familiarity: bool, bom: bool) -> Callable[[Prediction], None]:
    """Prints the header, and returns what prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]
    print(csv_line([*header, "familiarity"] if with_familiarity else header), end="", flush=True)

    def write(prediction: Prediction) -> None:
        row = [prediction.path, *(cell for pair in prediction.shown(top_k) for cell in pair)]
        print(csv_line([*row, prediction.shown_familiarity] if with_familiarity else row), end="", flush=True)

    return write


def write_json(prediction: Prediction) -> None:
    """Prints one line."""
    top = [{"label": label, "probability": probability} for label, probability in prediction.shown(1)]
    line = {"path": prediction.path, **top[0]} | ({"top": top} if len(top) > 1 else {})
    if prediction.familiarity is not None:
        line["familiarity"] = prediction.shown_familiarity
    print(json.dumps(line, default=repr), flush=True)
