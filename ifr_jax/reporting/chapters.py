"""What the report holds for each section, whatever the format."""

from collections.abc import Sequence
from typing import NamedTuple

from ifr_jax.evaluation.text_tables import format_backbone, format_episodes
from ifr_jax.reporting import tabulation
from ifr_jax.reporting.plots import Curves, Plot, difference_plots, step_curves, step_plot
from ifr_jax.reporting.sections import Section
from ifr_jax.reporting.settings import list_settings


class Chapter(NamedTuple):
    """One section, and all that is shown of it."""

    section: Section
    title: str
    tables: Sequence[tabulation.Table]
    curves: Sequence[Curves]
    plots: Sequence[Plot]
    settings: Sequence[tuple[str, str]]


def compose(sections: Sequence[Section], baseline: str | None) -> list[Chapter]:
    """Leaves out any table or plot that would be empty."""
    differences = {section: tabulation.difference_table(section, section.baseline(baseline)) for section in sections}
    bars = difference_plots(differences)
    chapters = []
    for section in sections:
        title = f"{section.name}: {format_episodes(section.config)}, {format_backbone(section.config)}"
        shown = [
            t
            for t in (tabulation.accuracy_table(section), differences[section], tabulation.published_table(section))
            if t.columns
        ]
        curves = step_curves(section)
        plots = [plot for plot in bars if plot.section == section.number]
        if curves:
            plots.append(step_plot(section, curves))
        chapters.append(Chapter(section, title, shown, curves, plots, list_settings(section)))
    return chapters
