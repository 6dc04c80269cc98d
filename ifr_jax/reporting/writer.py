"""`ifr report`: from work folders to files."""

import logging
import re
from collections.abc import Sequence

from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.runs import read_runs
from ifr_jax.evaluation.writing import write_whole
from ifr_jax.reporting.chapters import compose
from ifr_jax.reporting.charts import draw
from ifr_jax.reporting.markup import as_html, as_latex, as_markdown
from ifr_jax.reporting.paper_table import methods_latex
from ifr_jax.reporting.sections import merge
from ifr_jax.reporting.spreadsheet import figures_csv, settings_csv
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path

_WIDE_COLUMNS = 4
_PLOT_FILE = re.compile(r"(differences|steps)-\d+\.(png|pdf)")

_log = logging.getLogger(__name__)


def report(folders: Sequence[Location], output: Location | None = None, baseline: str | None = None) -> str:
    """Writes the tables, the plots and the page, and returns the Markdown.

    Args:
        folders: Work folders, finished or not.
        output: By default, `report` inside the first folder.
        baseline: The method that the others are compared with; by default `url`, or else the first.
    """
    sections = merge([run for folder in folders for run in read_runs(folder)])
    if baseline is not None:
        check_choice("baseline", baseline, dict.fromkeys(name for section in sections for name in section.methods))
    destination = as_path(folders[0]) / "report" if output is None else as_path(output)
    with files.explaining_failure(destination):
        if files.kind(destination) == "file":
            raise InputError(f"{destination} is a file, and the report needs a folder; choose another --output.")
    chapters = compose(sections, baseline)

    plots: dict[str, bytes] = {}
    wide, narrow = {}, {}
    for plot in (plot for chapter in chapters for plot in chapter.plots):
        wide[plot.name], pdf = draw(plot, max_columns=_WIDE_COLUMNS, formats=["png", "pdf"])
        plots |= {f"{plot.name}.png": wide[plot.name], f"{plot.name}.pdf": pdf}
        if len(plot.panels) > 1:
            (narrow[plot.name],) = draw(plot, max_columns=1, formats=["png"])
    markdown = as_markdown(chapters)
    texts = {
        "report.md": markdown + "\n",
        "report.tex": as_latex(chapters),
        "methods.tex": methods_latex(chapters),
        "report.html": as_html(chapters, wide, narrow),
        "report.csv": figures_csv(chapters),
        "settings.csv": settings_csv(chapters),
    }
    for name, content in (plots | {name: text.encode() for name, text in texts.items()}).items():
        write_whole(destination / name, content)
    with files.explaining_failure(destination):
        for name in files.list_names(destination):  # An earlier report's other plots would pass for this one's.
            if _PLOT_FILE.fullmatch(name) and name not in plots:
                files.remove(destination / name)
    _log.info("Wrote the tables, the plots and report.html to %s", destination)
    return markdown
