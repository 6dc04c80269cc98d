"""A summary as text, and the formatting that it shares with the report."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from ifr_jax.data.query_mix import BALANCED

_MAX_METHODS_ACROSS = 4
"""More methods than this go down the page, and each is compared only with the first."""

_TRANSDUCTIVE_MARK = "*"
NAMES_NOTE = "Every method is helped by the classes' names."
TRANSDUCTIVE_NOTE = f"{_TRANSDUCTIVE_MARK} Transductive: it also reads the episode's queries, without their labels."


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the tables of accuracies and paired differences, then how each dataset was read and run."""
    config, rows = summary["config"], list(summary["results"].items())
    if len(rows) > 1:
        rows.append(("average", summary["average"]))
    methods = list(summary["average"]["accuracy"])
    transductive = config.get("transductive", ())
    marked = {name: format_method(name, transductive) for name in methods}
    are_many = len(methods) > _MAX_METHODS_ACROSS
    shown = slice(len(methods) - 1 if are_many else None)
    pairs = [
        f"{marked[pair['method']]} - {marked[pair['baseline']]}" for pair in summary["average"]["differences"][shown]
    ]
    seeds = f" for each of {config['num_seeds']} seeds" if config["num_seeds"] > 1 else ""

    blocks = [
        f"Accuracy (%) with 95% intervals: {config['num_episodes']} {format_episodes(config)}{seeds}, "
        f"{format_backbone(config)}",
        _format_results(
            list(marked.values()),
            [[name, *(_format_cell(row["accuracy"][m]) for m in methods)] for name, row in rows],
            are_many,
        ),
    ]
    if pairs:
        cells = [[name, *(_format_cell(d, "+") for d in row["differences"][shown])] for name, row in rows]
        blocks += ["Paired differences (points), on the same episodes", _format_results(pairs, cells, are_many)]

    notes = [TRANSDUCTIVE_NOTE] if transductive else []
    notes += [NAMES_NOTE] if config.get("names") else []
    notes += [format_search(*item) for item in config.get("searches", {}).items()]
    for dataset, row in summary["results"].items():
        notes.append(f"{dataset}: {summary['datasets'][dataset]['description']}")
        if warning := summary["datasets"][dataset]["warning"]:
            notes.append(f"  Warning: {warning}")
        for method, entry in row["accuracy"].items():
            if "paths" in entry:
                counts = ", ".join(f"{path} ({count} episodes)" for path, count in entry["paths"].items())
                notes.append(f"  {method} path: {counts}")
    return "\n\n".join([*blocks, "\n".join(notes)])


def format_method(name: str, transductive: Container[str]) -> str:
    """Marks a method that is among the transductive ones."""
    return name + _TRANSDUCTIVE_MARK if name in transductive else name


def format_episodes(config: Mapping[str, Any]) -> str:
    """Says what kind of episodes a run has."""
    queries = config.get("queries", BALANCED)
    return f"{config['protocol']} episodes" + ("" if queries == BALANCED else f" with {queries} queries")


def format_search(method: str, search: Mapping[str, Any]) -> str:
    """Says what a grid chose."""
    chosen, count = format_values(search["chosen"]), len(search["points"])
    return f"{method}: {chosen} was the best of {count} on {', '.join(search['validation'])} (validation)."


def format_values(values: Mapping[str, Any]) -> str:
    """Writes settings as `learning_rate=0.1 num_steps=20`."""
    return " ".join(f"{k}={','.join(map(str, v)) if isinstance(v, list | tuple) else v}" for k, v in values.items())


def format_backbone(config: Mapping[str, Any]) -> str:
    """Says where a run's features came from. Given ones have no image size."""
    return config["backbone"] + (f" at {config['image_size']} px" if config["image_size"] else "")


def format_estimate(mean: float, ci95: float | None, sign: str = "", decimals: int = 2) -> str:
    """Writes fractions as percentages, such as `61.20 ± 0.85`. `sign` is that of a format specification."""
    text = f"{100 * mean:{sign}.{decimals}f}"
    return text if ci95 is None else f"{text} ± {100 * ci95:.{decimals}f}"


def format_grid(grid: Sequence[Sequence[str]], style: str = "simple") -> str:
    """Lays out a header and its rows in one of `tabulate`'s styles, with names to the left and figures to the right."""
    header, *rows = grid
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, style, disable_numparse=True, colalign=alignment)


def _format_cell(estimate: Mapping[str, float], sign: str = "") -> str:
    return format_estimate(estimate["mean"], estimate["ci95"], sign)


def _format_results(columns: Sequence[str], rows: Sequence[Sequence[str]], transposed: bool) -> str:
    grid = [["method" if transposed else "dataset", *columns], *rows]
    return format_grid(list(zip(*grid, strict=True)) if transposed else grid)
