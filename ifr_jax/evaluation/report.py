"""A summary as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the tables of accuracies and paired differences, then how each dataset was read and run."""
    config, rows = summary["config"], list(summary["results"].items())
    if len(rows) > 1:
        rows.append(("average", summary["average"]))
    methods = list(summary["average"]["accuracy"])
    pairs = [f"{pair['method']} - {pair['baseline']}" for pair in summary["average"]["differences"]]

    blocks = [
        f"Accuracy (%) with 95% intervals: {config['num_episodes']} {config['protocol']} episodes, "
        f"{config['backbone']} at {config['image_size']} px",
        _table(methods, [[name, *(_cell(row["accuracy"][method]) for method in methods)] for name, row in rows]),
    ]
    if pairs:
        blocks.append("Paired differences (points), on the same episodes")
        blocks.append(_table(pairs, [[name, *(_cell(d, "+") for d in row["differences"])] for name, row in rows]))

    notes = []
    for dataset, row in summary["results"].items():
        notes.append(f"{dataset}: {summary['datasets'][dataset]['description']}")
        for method, entry in row["accuracy"].items():
            if "paths" in entry:
                counts = ", ".join(f"{path} ({count} episodes)" for path, count in entry["paths"].items())
                notes.append(f"  {method} path: {counts}")
    return "\n\n".join([*blocks, "\n".join(notes)])


def _cell(estimate: Mapping[str, float], sign: str = "") -> str:
    return f"{100 * estimate['mean']:{sign}.2f} ± {100 * estimate['ci95']:.2f}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignment = ("left", *["right"] * len(columns))
    return tabulate(rows, ["dataset", *columns], disable_numparse=True, colalign=alignment)
