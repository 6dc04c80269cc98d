"""The report as Markdown, LaTeX and HTML."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence

import jinja2
from PIL import Image

from ifr_jax.evaluation.text_tables import format_estimate, format_grid
from ifr_jax.reporting import escaping
from ifr_jax.reporting.chapters import Chapter
from ifr_jax.reporting.tabulation import Column, Row, Table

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


def as_markdown(chapters: Sequence[Chapter]) -> str:
    """Returns tables as GitHub reads them, with links to the plots' files."""
    text, blocks = escaping.markdown, []
    for chapter in chapters:
        blocks += [f"## {text(chapter.title)}", *(f"> {text(note)}" for note in chapter.section.notes)]
        for table in chapter.tables:
            pipes = format_grid(_grid(table, table.columns, text, "**{}**".format), "pipe")
            blocks += [f"### {table.caption}", pipes, *map(text, table.notes)]
        blocks += [f"![{text(plot.caption)}]({plot.name}.png)" for plot in chapter.plots]
        blocks += ["### Settings", "\n".join(f"- {text(name)}: {text(value)}" for name, value in chapter.settings)]
    return "\n\n".join(blocks)


def as_latex(chapters: Sequence[Chapter]) -> str:
    """Returns a whole document. A wide table is cut into several, each with its notes."""
    text, blocks = escaping.latex, [_LATEX_PREAMBLE]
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
        finalize=lambda value: escaping.spelled_out(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    environment.filters["width"] = lambda png: round(Image.open(io.BytesIO(png)).width / _PIXEL_DENSITY)
    environment.globals |= {"figure": _figure, "episodes": _episodes, "is_best": _is_best}
    return environment.get_template("page.html.jinja").render(chapters=chapters, wide=wide, narrow=narrow)


def _tabular(table: Table, columns: Sequence[Column]) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _grid(table, columns, escaping.latex, r"\textbf{{{}}}".format))
    count = sum(row.kind == "dataset" for row in table.rows)
    body = [*rows[:count], r"\midrule", *rows[count:]] if rows[count:] else rows
    opening = rf"\begin{{tabular}}{{lr{'r' * len(columns)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _grid(
    table: Table, columns: Sequence[Column], text: Callable[[str], str], bold: Callable[[str], str]
) -> list[list[str]]:
    grid = [["Dataset", *(text(table.heading(column)) for column in columns), "Episodes"]]
    for row in table.rows:
        figures = [bold(_figure(row, c)) if _is_best(table, row, c) else _figure(row, c) for c in columns]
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
