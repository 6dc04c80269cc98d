"""Prints predictions, as CSV or JSON Lines."""

import csv
import json
import sys
from collections.abc import Callable
from typing import Any

from ifr_jax.text import as_text

Writer = Callable[[str, list[tuple[Any, float]]], object]
"""Prints an image's path, and its likeliest labels with their probabilities."""


def start_csv(top_k: int, bom: bool) -> Writer:
    """Prints the header, and returns what prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    quoting = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    writer.writerow(["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))])

    def write(path: str, best: list[tuple[Any, float]]) -> None:
        row = [as_text(path), *(as_text(cell) for pair in best for cell in pair)]
        # A spreadsheet may split at these too, and a formula could start after one.
        (quoting if set("\r\t;") & set("".join(map(str, row))) else writer).writerow(row)

    return write


def write_json(path: str, best: list[tuple[Any, float]]) -> None:
    """Prints one line."""
    top = [{"label": label, "probability": probability} for label, probability in best]
    print(json.dumps({"path": path, **top[0]} | ({"top": top} if len(top) > 1 else {}), default=repr))
