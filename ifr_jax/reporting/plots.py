"""What the plots show: the paper's Figures 8 and 11."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ifr_jax.evaluation.results import estimate
from ifr_jax.reporting import tabulation
from ifr_jax.reporting.sections import Section
from ifr_jax.reporting.tabulation import Cell, Column, Row, Table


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
    """`name` is the stem of its files, and `section` the number of the section that it follows."""

    name: str
    section: int
    caption: str
    panels: Sequence[Bars | Curves]
    footnotes: Sequence[str]


def difference_plots(differences: Mapping[Section, Table]) -> list[Plot]:
    """Gives a comparison that several backbones share a panel for each. A section's others share one plot."""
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
        Plot(f"differences-{index}", number, caption, panels, tabulation.footnotes([r for p in panels for r in p.rows]))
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
            found.append(Curves(tabulation.dataset_row(section, dataset, {}, len(sample)), points))
    return found


def step_plot(section: Section, curves: Sequence[Curves]) -> Plot:
    """Gives each dataset a panel."""
    footnotes = tabulation.footnotes([panel.row for panel in curves])
    return Plot(f"steps-{section.number}", section.number, "Accuracy by adaptation step", curves, footnotes)
