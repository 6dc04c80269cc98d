"""Prints predictions, as CSV or JSON Lines."""

import json
import sys
from collections.abc import Callable
from typing import Any

from ifr_jax.text import csv_line

Writer = Callable[[str, list[tuple[Any, float]]], object]
"""Prints an image's path, and its likeliest labels with their probabilities."""


def start_csv(top_k: int, bom: bool) -> Writer:
    """Prints the header, and returns what prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    sys.stdout.write(csv_line(["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]))

    def write(path: str, best: list[tuple[Any, float]]) -> None:
        sys.stdout.write(csv_line([path, *(cell for pair in best for cell in pair)]))

    return write


def write_json(path: str, best: list[tuple[Any, float]]) -> None:
    """Prints one line."""
    top = [{"label": label, "probability": probability} for label, probability in best]
    print(json.dumps({"path": path, **top[0]} | ({"top": top} if len(top) > 1 else {}), default=repr))
