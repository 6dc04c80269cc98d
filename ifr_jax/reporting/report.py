"""`ifr report`: from work folders to tables and plots, and those as Markdown, HTML, LaTeX and CSV."""

import base64
import collections
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.results import (
    TRANSDUCTIVE_NOTE,
    format_backbone,
    format_episodes,
    format_estimate,
    format_grid,
    format_method,
)
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.legacy.outputs import is_report_file
from ifr_jax.reporting.plots import Curves, Plot, difference_plots, draw, step_curves, step_plot
from ifr_jax.reporting.sections import Section, list_settings, merge
from ifr_jax.reporting.tables import (
    Cell,
    Column,
    Row,
    Table,
    accuracy_table,
    difference_table,
    footnotes,
    published_table,
)
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath, Location, as_path
from ifr_jax.storage.outputs import FOLDER_RECEIPTS, Writer
from ifr_jax.text import csv_line, spelled_out

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # At a row's start, these are arguments of \\.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "†": r"\dag{}",
}
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,lmodern}
\setlength{\parindent}{0pt}
\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\raggedright
\begin{document}"""
_LATEX_COLUMNS = 6  # Even, so that a quoted column stays beside its measured one.
_PIXEL_DENSITY = 1.4  # A plot's pixels to each of the page's.
_FIGURE_COLUMNS = (
    *("section", "backbone", "protocol", "table", "row", "dataset", "seen", "episodes"),
    *("method", "baseline", "steps", "mean", "ci95", "quoted_from", "warning"),
    *("queries", "transductive"),
)
_WIDE_COLUMNS = 4
_TEXT_FILES = ("report.md", "report.tex", "methods.tex", "report.html", "report.csv", "settings.csv")
_PLOT_FILE = re.compile(r"(differences|steps)-\d+\.(png|pdf)")

_log = logging.getLogger(__name__)


class Chapter(NamedTuple):
    """One section, and all that is shown of it."""

    section: Section
    title: str
    tables: Sequence[Table]
    curves: Sequence[Curves]
    plots: Sequence[Plot]
    settings: Sequence[tuple[str, str]]


def write_report(
    folders: Sequence[Location], output: Location | None = None, baseline: str | None = None, overwrite: bool = False
) -> str:
    """Writes the tables, the plots and the page, and returns the Markdown.

    Args:
        folders: Work folders, finished or not.
        output: By default, `report` inside the first folder.
        baseline: The method that the others are compared with; by default `url`, or else the first.
        overwrite: Whether it may replace files that no report wrote, or that were edited since.
    """
    sections = merge([run for folder in folders for run in read_runs(folder)])
    if baseline is not None:
        check_choice("baseline", baseline, dict.fromkeys(name for section in sections for name in section.methods))
    destination = as_path(folders[0]) / "report" if output is None else as_path(output)
    with files.explaining_failure(destination):
        if files.kind(destination) == "file":
            raise InputError(f"{destination} is a file, and the report needs a folder; choose another --output.")
    chapters = compose(sections, baseline)
    plot_files = [f"{plot.name}.{form}" for chapter in chapters for plot in chapter.plots for form in ("png", "pdf")]
    writer = _report_writer(destination, overwrite)
    writer.check(*(destination / name for name in (*_TEXT_FILES, *plot_files)))

    plots: dict[str, bytes] = {}
    wide, narrow = {}, {}
    for plot in (plot for chapter in chapters for plot in chapter.plots):
        wide[plot.name], pdf = draw(plot, max_columns=_WIDE_COLUMNS, formats=["png", "pdf"])
        plots |= {f"{plot.name}.png": wide[plot.name], f"{plot.name}.pdf": pdf}
        if len(plot.panels) > 1:
            (narrow[plot.name],) = draw(plot, max_columns=1, formats=["png"])
    markdown = as_markdown(chapters)
    page = as_html(chapters, wide, narrow)
    texts = (
        markdown + "\n",
        as_latex(chapters),
        methods_latex(chapters),
        page,
        figures_csv(chapters),
        settings_csv(chapters),
    )
    for name, content in (plots | dict(zip(_TEXT_FILES, map(str.encode, texts), strict=True))).items():
        writer.write(destination / name, content)
    with files.explaining_failure(destination):
        for name in files.list_names(destination):  # An earlier report's other plots would pass for this one's.
            if _PLOT_FILE.fullmatch(name) and name not in plots:
                writer.remove(destination / name)
    _log.info("Wrote the tables, the plots and report.html to %s", output or os.path.join(folders[0], "report"))
    return markdown


def _report_writer(folder: AnyPath, overwrite: bool) -> Writer:
    """Returns the folder's writer. A report with no receipts is recognised now, as its files vouch for each other."""
    has_no_receipts = isinstance(folder, Path) and folder.is_dir() and not (folder / FOLDER_RECEIPTS).exists()
    with files.explaining_failure(folder):
        earlier = set(filter(is_report_file, Path(folder).iterdir())) if has_no_receipts else set()
    return Writer.in_folder(folder, overwrite, earlier.__contains__)


def compose(sections: Sequence[Section], baseline: str | None) -> list[Chapter]:
    """Returns each section with its tables, plots and settings, leaving out any table or plot that would be empty."""
    differences = {section: difference_table(section, section.baseline(baseline)) for section in sections}
    bars = difference_plots(differences)
    chapters = []
    for section in sections:
        title = f"{section.name}: {format_episodes(section.config)}, {format_backbone(section.config)}"
        tables = [accuracy_table(section), differences[section], published_table(section)]
        curves = step_curves(section)
        plots = [plot for plot in bars if plot.section == section.number]
        if curves:
            plots.append(step_plot(section, curves))
        chapters.append(
            Chapter(section, title, [t for t in tables if t.columns], curves, plots, list_settings(section))
        )
    return chapters


def as_markdown(chapters: Sequence[Chapter]) -> str:
    """Returns tables as GitHub reads them, with links to the plots' files."""
    text, blocks = escape_markdown, []
    for chapter in chapters:
        blocks += [f"## {text(chapter.title)}", *(f"> {text(note)}" for note in chapter.section.notes)]
        for table in chapter.tables:
            pipes = format_grid(_grid(table, table.columns, text, "**{}**"), "pipe")
            blocks += [f"### {table.caption}", pipes, *map(text, table.notes)]
        blocks += [f"![{text(plot.caption)}]({plot.name}.png)" for plot in chapter.plots]
        blocks += ["### Settings", "\n".join(f"- {text(name)}: {text(value)}" for name, value in chapter.settings)]
    return "\n\n".join(blocks)


def as_latex(chapters: Sequence[Chapter]) -> str:
    """Returns a whole document. A wide table is cut into several, each with its notes."""
    text, blocks = escape_latex, [_LATEX_PREAMBLE]
    for chapter in chapters:
        blocks.append(rf"\section*{{{text(chapter.title)}}}")
        blocks += [rf"\textbf{{{text(note)}}}" for note in chapter.section.notes]
        for table in chapter.tables:
            blocks.append(rf"\subsection*{{{text(table.caption)}}}")
            for start in range(0, len(table.columns), _LATEX_COLUMNS):
                tabular = _tabular(table, table.columns[start : start + _LATEX_COLUMNS])
                blocks.append(f"\\fit{{%\n{tabular}}}\\smallskip")
                blocks += [*(rf"{{\footnotesize {text(note)}\par}}" for note in table.notes), r"\bigskip"]
        items = "".join(f"\\item {text(name)}: {text(value)}\n" for name, value in chapter.settings)
        blocks += [r"\subsection*{Settings}", f"\\begin{{itemize}}\\footnotesize\n{items}\\end{{itemize}}"]
    return "\n\n".join([*blocks, "\\end{document}\n"])


def as_html(chapters: Sequence[Chapter], wide: Mapping[str, bytes], narrow: Mapping[str, bytes]) -> str:
    """Returns a page that holds each plot twice: the PNG files for wide and for narrow screens, by its name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: spelled_out(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    environment.filters["width"] = lambda png: round(Image.open(io.BytesIO(png)).width / _PIXEL_DENSITY)
    environment.globals |= {"figure": _figure, "episodes": _episodes, "is_best": _is_best}
    return environment.get_template("page.html.jinja").render(chapters=chapters, wide=wide, narrow=narrow)


def _tabular(table: Table, columns: Sequence[Column]) -> str:
    header, *rows = map(_latex_row, _grid(table, columns, escape_latex, r"\textbf{{{}}}"))
    count = sum(row.kind == "dataset" for row in table.rows)
    body = [*rows[:count], r"\midrule", *rows[count:]] if rows[count:] else rows
    opening = rf"\begin{{tabular}}{{lr{'r' * len(columns)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _grid(table: Table, columns: Sequence[Column], text: Callable[[str], str], bold: str) -> list[list[str]]:
    """Returns a header and rows of cells. `text` escapes a name, and `bold` is the format string for a best figure."""
    grid = [["Dataset", *(text(table.heading(column)) for column in columns), "Episodes"]]
    for row in table.rows:
        figures = [bold.format(_figure(row, c)) if _is_best(table, row, c) else _figure(row, c) for c in columns]
        grid.append([text(row.label), *figures, _episodes(row)])
    return grid


def _figure(row: Row, column: Column) -> str:
    if (cell := row.cells.get(column)) is None:
        return "n/a"
    if row.kind == "rank":
        return f"{cell.mean:.2f}"
    sign = "" if column.baseline is None else "+z"
    return format_estimate(cell.mean, cell.ci95, sign, decimals=1 if column.quoted else 2)


def _episodes(row: Row) -> str:
    if row.episodes is None:
        return ""
    return str(row.episodes) if row.episodes >= (row.planned or 0) else f"{row.episodes} of {row.planned}"


def _is_best(table: Table, row: Row, column: Column) -> bool:
    if table.kind != "accuracy" or len(row.cells) < 2:
        return False
    best = (min if row.kind == "rank" else max)(row.cells, key=lambda other: row.cells[other].mean)
    return _figure(row, column).split()[0] == _figure(row, best).split()[0]


def figures_csv(chapters: Sequence[Chapter]) -> str:
    """Returns each figure of a table, and each point of a curve."""
    lines: list[Sequence[object]] = [_FIGURE_COLUMNS]
    for chapter in chapters:
        section = chapter.section
        for table, row, column, steps, cell in _figures(chapter):
            place = section.number, section.config["backbone"], section.config["protocol"], table, row.kind, row.name
            episodes = None if column.quoted else row.episodes
            warning = " ".join([*row.warnings, *section.notes])
            more = warning, section.config["queries"], column.method in section.transductive
            lines.append((*place, row.seen, episodes, column.method, column.baseline, steps, *cell, *more))
    return _csv(lines)


def settings_csv(chapters: Sequence[Chapter]) -> str:
    """Returns each setting of each section."""
    lines = [(chapter.section.number, *setting) for chapter in chapters for setting in chapter.settings]
    return _csv([("section", "setting", "value"), *lines])


def _figures(chapter: Chapter) -> Iterator[tuple[str, Row, Column, int | None, Cell]]:
    for table in chapter.tables:
        for row in table.rows:
            for column, cell in row.cells.items():
                if column.quoted or table.kind != "published":
                    yield table.kind, row, column, None, cell
    for row, points in chapter.curves:
        for method, cells in points.items():
            for steps, cell in cells.items():
                yield "steps", row, Column(method), steps, cell


def _csv(lines: Iterable[Sequence[object]]) -> str:
    return "".join(csv_line(spelled_out(cell) if isinstance(cell, str) else cell for cell in line) for line in lines)


def methods_latex(chapters: Sequence[Chapter]) -> str:
    """Returns tables as a paper prints them, with methods down the side and datasets by protocol across.

    There is one for each set of sections that differ only in their protocol. They need `booktabs`.
    """
    alike = collections.defaultdict(list)
    for chapter in chapters:
        alike[chapter.section.conditions].append(chapter)
    return "\n".join(_paper_table(sorted(own, key=_protocol_order)) for own in alike.values())


def _paper_table(chapters: Sequence[Chapter]) -> str:
    sections = [chapter.section for chapter in chapters]
    datasets: dict[str, list[tuple[Section, Row]]] = collections.defaultdict(list)
    for chapter in chapters:
        for row in chapter.tables[0].rows:
            if row.kind != "rank":
                datasets[row.label].append((chapter.section, row))
    datasets = dict(sorted(datasets.items(), key=lambda item: item[1][0][1].kind == "average"))
    columns = [column for own in datasets.values() for column in own]

    transductive = set[str]().union(*(section.transductive for section in sections))
    methods = dict.fromkeys(method for section in sections for method in section.methods)
    groups = [group for flag in (False, True) if (group := [m for m in methods if (m in transductive) == flag])]
    body = []
    for group in groups:
        body.append(r"\midrule")
        for method in group:
            name = format_method(method, transductive)
            body.append(_latex_row([escape_latex(name), *(_paper_cell(row, method, group) for _, row in columns)]))

    opening = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(_paper_caption(sections, columns, bool(transductive)))}}}",
    ]
    tabular = [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", *_paper_header(datasets, sections), *body]
    return "\n".join([*opening, *tabular, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _paper_header(datasets: dict[str, list[tuple[Section, Row]]], sections: Sequence[Section]) -> list[str]:
    """Returns the rows of datasets and of their protocols. If all have the same ways, only the shots are named."""
    ways = {re.sub(r"\d+shot", "", section.config["protocol"]) for section in sections}
    spans, rules, protocols, start = [], [], [], 2
    for label, own in datasets.items():
        spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{escape_latex(label)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + len(own) - 1}}}")
        protocols += [section.config["protocol"] for section, _ in own]
        start += len(own)
    if len(ways) == 1:
        protocols = [re.sub(r".*?(\d+)shot", r"\1-shot", protocol) for protocol in protocols]
    return [_latex_row(["", *spans]), " ".join(rules), _latex_row(["Method", *map(escape_latex, protocols)])]


def _paper_cell(row: Row, method: str, rivals: Sequence[str]) -> str:
    """Returns a method's score, in bold if no rival's is higher. Transductive methods are rivals only of each other."""
    cells = {name: row.cells[Column(name)] for name in rivals if Column(name) in row.cells}
    if method not in cells:
        return "n/a"
    figure, best = format_estimate(*cells[method][:2], decimals=1), max(cell.mean for cell in cells.values())
    is_best = len(cells) > 1 and figure.split()[0] == format_estimate(best, None, decimals=1)
    return rf"\textbf{{{figure}}}" if is_best else figure


def _paper_caption(sections: Sequence[Section], columns: Sequence[tuple[Section, Row]], has_transductive: bool) -> str:
    config = sections[0].config
    counts = " or ".join(map(str, sorted({row.episodes for _, row in columns if row.episodes})))
    protocols = ", ".join(section.config["protocol"] for section in sections)
    sentences = [
        f"Accuracy (%) with 95% intervals over {counts or 'no'} episodes ({protocols}) with {config['queries']} "
        f"queries, on {format_backbone(config)}.",
        *([TRANSDUCTIVE_NOTE] if has_transductive else []),
        *(f"{section.config['protocol']}, {one}" for section in sections for one in section.searches.values()),
        *footnotes([row for _, row in columns]),
        *(note for section in sections for note in section.notes),
    ]
    if differing := _with_several_settings(sections):
        sentences.append(f"The settings of {', '.join(differing)} differ between protocols.")
    return " ".join(sentences)


def _with_several_settings(sections: Sequence[Section]) -> list[str]:
    settings = collections.defaultdict(set)
    for section in sections:
        for method, fields in section.methods.items():
            settings[method].add(repr(fields))
    return [method for method, own in settings.items() if len(own) > 1]


def _protocol_order(chapter: Chapter) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", chapter.section.config["protocol"])]


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def escape_markdown(text: str) -> str:
    """Keeps a user's name from being read as markup. An underscore within a word is never emphasis, and stays."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", spelled_out(text))


def escape_latex(text: str) -> str:
    """Keeps a user's name from being read as markup, and spells out what pdfLaTeX cannot set: all beyond Latin-1."""
    printable = spelled_out(text, lambda c: ord(c) < 256 or c in _LATEX_ESCAPES)
    escaped = "".join(_LATEX_ESCAPES.get(c, c) for c in printable)
    return re.sub(r"([-<>,'])(?=\1)", r"\1{}", escaped)  # Doubled, these are ligatures.
