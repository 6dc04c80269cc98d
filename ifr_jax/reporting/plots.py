"""Plots of paired differences and of accuracy by step, as in the IFR paper's Figures 8 and 11.

Nothing here touches pyplot or matplotlib's settings.
"""

import collections
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ifr_jax.evaluation.results import estimate
from ifr_jax.pictures import drawable
from ifr_jax.reporting.sections import Section
from ifr_jax.reporting.tables import Cell, Column, Row, Table, dataset_row, footnotes

_PANEL_WIDTH, _LINE_HEIGHT = 3.4, 0.17  # Inches.
_CURVES_HEIGHT = 2.4
_TEXT_SIZE, _TITLE_SIZE = 8, 9  # Points.
_LETTERS_ACROSS_A_PANEL = 40
_TITLE_LETTERS, _ROW_LABEL_LETTERS, _FOOTNOTE_LETTERS = 34, 22, 50
_DOTS_PER_INCH = 150
_BARS = {True: ("seen", "#e69f00"), False: ("unseen", "#0072b2"), None: ("", "#0072b2")}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MARKERS = "os^Dv"
_BAND_OPACITY = 0.15


class Bars(NamedTuple):
    """One column of a table of differences, with a bar for each dataset."""

    title: str
    column: Column
    rows: Sequence[Row]


class Curves(NamedTuple):
    """For each method, its accuracy on one dataset by number of steps; under None if it takes no steps."""

    row: Row
    points: Mapping[str, Mapping[int | None, Cell]]


class Plot(NamedTuple):
    """What one picture shows. `name` is the stem of its files, and `section` the number of the section it is in."""

    name: str
    section: int
    caption: str
    panels: Sequence[Bars | Curves]
    footnotes: Sequence[str]


def difference_plots(differences: Mapping[Section, Table]) -> list[Plot]:
    """Returns the plots of each section's table of differences.

    A comparison that several backbones share gets a plot with a panel for each. A section's others share one plot.
    """
    alike = collections.defaultdict(list)
    for section, table in differences.items():
        protocol = tuple(section.config[key] for key in ("protocol", "queries", "names", "split", "seed"))
        rows = [row for row in table.rows if row.kind == "dataset"]
        for column in table.columns:
            if any(column in row.cells for row in rows):
                settings = [repr(section.methods[name]) for name in (column.method, column.baseline or "")]
                alike[*protocol, column, *settings].append((section, Bars(table.heading(column), column, rows)))

    groups = collections.defaultdict(list)
    for key, found in alike.items():
        first, panel = found[0]
        if len(found) > 1:
            caption = f"Paired differences {panel.title}, with a panel for each section's backbone"
            groups[first.number, caption, key] = [b._replace(title=f"{s.name}: {b.title}") for s, b in found]
        else:
            groups[first.number, "Paired differences by dataset", ()].append(panel)
    return [
        Plot(f"differences-{index}", number, caption, panels, footnotes([r for p in panels for r in p.rows]))
        for index, ((number, caption, _), panels) in enumerate(groups.items(), start=1)
    ]


def step_curves(section: Section) -> list[Curves]:
    """Returns curves for each dataset on which a method was also stopped early."""
    found = []
    for dataset in section.datasets:
        paired = dataset.paired_accuracies(curves=True)
        if any(steps is not None for _, steps in paired):
            points: dict[str, dict[int | None, Cell]] = {method: {} for method in section.methods}
            for (method, steps), sample in paired.items():
                taken = dataset.settings[method].get("num_steps") if steps is None else steps
                points[method][taken] = Cell(**estimate([sample]))
            found.append(Curves(dataset_row(section, dataset, {}, len(sample)), points))
    return found


def step_plot(section: Section, curves: Sequence[Curves]) -> Plot:
    """Returns the plot of accuracy by step, with a panel for each dataset."""
    notes = footnotes([panel.row for panel in curves])
    return Plot(f"steps-{section.number}", section.number, "Accuracy by adaptation step", curves, notes)


def draw(plot: Plot, max_columns: int, formats: Sequence[str]) -> list[bytes]:
    """Returns the contents of an image file in each format."""
    num_rows = math.ceil(len(plot.panels) / max_columns)
    num_columns = math.ceil(len(plot.panels) / num_rows)
    figure = Figure(layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.08))
    legend: dict[str, Any] = {}
    heights = []
    scale = _scale([panel for panel in plot.panels if isinstance(panel, Bars)])
    for index, panel in enumerate(plot.panels, start=1):
        axes = figure.add_subplot(num_rows, num_columns, index)
        axes.tick_params(labelsize=_TEXT_SIZE)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(panel, Bars):
            legend |= _draw_bars(axes, panel, scale)
            heights.append(1 + 1.1 * _LINE_HEIGHT * len(panel.rows))
        else:
            legend |= _draw_curves(axes, panel)
            heights.append(_CURVES_HEIGHT)

    entry_letters = 6 + max(map(len, legend), default=0)
    across = max(1, min(len(legend), _LETTERS_ACROSS_A_PANEL * num_columns // entry_letters))
    if legend:
        handles, labels = legend.values(), [_plain(label, _LETTERS_ACROSS_A_PANEL) for label in legend]
        figure.legend(handles, labels, loc="outside upper center", ncols=across, fontsize=_TEXT_SIZE, frameon=False)
    lines = [line for note in plot.footnotes for line in textwrap.wrap(note, _FOOTNOTE_LETTERS * num_columns)]
    if lines:
        figure.supxlabel("\n".join(map(_plain, lines)), x=0.01, horizontalalignment="left", fontsize=_TEXT_SIZE)
    margins = _LINE_HEIGHT * (math.ceil(len(legend) / across) + len(lines))
    figure.set_size_inches(_PANEL_WIDTH * num_columns + 0.4, max(heights) * num_rows + margins)

    files = []
    for name in formats:
        file = io.BytesIO()
        figure.savefig(file, format=name, dpi=_DOTS_PER_INCH)
        figure.set_layout_engine("none")  # Laying out takes most of the time, and once is enough.
        files.append(file.getvalue())
    return files


def _interval(cell: Cell) -> tuple[float, float]:
    """Returns the ends of a figure's 95% interval, in percentage points."""
    half_width = cell.ci95 or 0
    return 100 * (cell.mean - half_width), 100 * (cell.mean + half_width)


def _scale(panels: Sequence[Bars]) -> tuple[float, float]:
    """Returns limits, in points, that hold zero and every panel's intervals."""
    cells = [row.cells[panel.column] for panel in panels for row in panel.rows if panel.column in row.cells]
    ends = [0, *(end for cell in cells for end in _interval(cell))]
    margin = 0.05 * (max(ends) - min(ends)) or 1
    return min(ends) - margin, max(ends) + margin


def _draw_bars(axes: Axes, panel: Bars, scale: tuple[float, float]) -> dict[str, Any]:
    """Draws a panel, and returns its entries for the legend."""
    legend: dict[str, Any] = {}
    for seen, (label, colour) in _BARS.items():
        rows = {i: row for i, row in enumerate(panel.rows) if row.seen is seen and panel.column in row.cells}
        if cells := [row.cells[panel.column] for row in rows.values()]:
            means, errors = [100 * cell.mean for cell in cells], [100 * (cell.ci95 or 0) for cell in cells]
            bars = axes.barh(list(rows), means, xerr=errors, color=colour, error_kw={"linewidth": 0.8})
            if label:
                legend[label] = bars[0]
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_yticks(
        range(len(panel.rows)), [_plain(row._replace(seen=None).label, _ROW_LABEL_LETTERS) for row in panel.rows]
    )
    axes.set(xlim=scale, ylim=(len(panel.rows) - 0.4, -0.6), axisbelow=True)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="x", linewidth=0.4)
    axes.set_title(_plain(panel.title, _TITLE_LETTERS), fontsize=_TITLE_SIZE, loc="right")
    axes.set_xlabel("Difference (points), 95% interval", fontsize=_TEXT_SIZE, loc="right")
    return legend


def _draw_curves(axes: Axes, panel: Curves) -> dict[str, Any]:
    """Draws a panel, and returns its entries for the legend."""
    legend = {}
    for index, (method, points) in enumerate(panel.points.items()):
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index // len(_COLOURS) % len(_MARKERS)]
        band: dict[str, Any] = {"color": colour, "alpha": _BAND_OPACITY, "linewidth": 0}
        if None in points:
            legend[method] = axes.axhline(100 * points[None].mean, color=colour, linestyle="--", linewidth=1)
            axes.axhspan(*_interval(points[None]), **band)
        if steps := sorted(step for step in points if step is not None):
            means = [100 * points[step].mean for step in steps]
            (legend[method],) = axes.plot(steps, means, color=colour, marker=marker, markersize=3, linewidth=1)
            lows, highs = zip(*(_interval(points[step]) for step in steps), strict=True)
            axes.fill_between(steps, lows, highs, **band)
    axes.locator_params(axis="x", integer=True, nbins=6)
    axes.grid(linewidth=0.4)
    axes.set_title(_plain(panel.row.label, _TITLE_LETTERS), fontsize=_TITLE_SIZE)
    axes.set_xlabel(f"Steps ({panel.row.episodes} episodes)", fontsize=_TEXT_SIZE)
    axes.set_ylabel("Accuracy (%), 95% interval", fontsize=_TEXT_SIZE)
    return legend


def _plain(text: str, length: int | None = None) -> str:
    """Returns text that the font can draw, with no mathematics."""
    return drawable(text, length).replace("$", r"\$")
