"""The report as CSV: a line for each figure, at full precision."""

from collections.abc import Iterable, Iterator, Sequence

from ifr_jax.reporting.chapters import Chapter
from ifr_jax.reporting.tabulation import Cell, Column, Row
from ifr_jax.text import csv_line, spelled_out

_FIGURE_COLUMNS = (
    *("section", "backbone", "protocol", "table", "row", "dataset", "seen", "episodes"),
    *("method", "baseline", "steps", "mean", "ci95", "quoted_from", "warning"),
    *("queries", "transductive"),
)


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
