"""A summary as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

_MAX_METHODS_ACROSS = 4
"""More methods than this go down the page, and each is compared only with the first."""


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the tables of accuracies and paired differences, then how each dataset was read and run."""
    config, rows = summary["config"], list(summary["results"].items())
    if len(rows) > 1:
        rows.append(("average", summary["average"]))
    methods = list(summary["average"]["accuracy"])
    are_many = len(methods) > _MAX_METHODS_ACROSS
    shown = slice(len(methods) - 1 if are_many else None)
    pairs = [f"{pair['method']} - {pair['baseline']}" for pair in summary["average"]["differences"][shown]]
    seeds = f" for each of {config['num_seeds']} seeds" if config["num_seeds"] > 1 else ""

    blocks = [
        f"Accuracy (%) with 95% intervals: {config['num_episodes']} {config['protocol']} episodes{seeds}, "
        f"{config['backbone']} at {config['image_size']} px",
        _table(methods, [[name, *(_cell(row["accuracy"][m]) for m in methods)] for name, row in rows], are_many),
    ]
    if pairs:
        cells = [[name, *(_cell(d, "+") for d in row["differences"][shown])] for name, row in rows]
        blocks += ["Paired differences (points), on the same episodes", _table(pairs, cells, are_many)]

    notes = []
    for dataset, row in summary["results"].items():
        notes.append(f"{dataset}: {summary['datasets'][dataset]['description']}")
        if warning := summary["datasets"][dataset]["warning"]:
            notes.append(f"  Warning: {warning}")
        for method, entry in row["accuracy"].items():
            if "paths" in entry:
                counts = ", ".join(f"{path} ({count} episodes)" for path, count in entry["paths"].items())
                notes.append(f"  {method} path: {counts}")
    return "\n\n".join([*blocks, "\n".join(notes)])


def _cell(estimate: Mapping[str, float], sign: str = "") -> str:
    return f"{100 * estimate['mean']:{sign}.2f} ± {100 * estimate['ci95']:.2f}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]], transposed: bool) -> str:
    grid = [["method" if transposed else "dataset", *columns], *rows]
    header, *body = zip(*grid, strict=True) if transposed else grid
    return tabulate(body, header, disable_numparse=True, colalign=("left", *["right"] * (len(header) - 1)))
