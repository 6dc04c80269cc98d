"""A section's figures as tables, in no particular format, and published figures where they apply."""

import functools
import importlib.resources
import re
import tomllib
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from ifr_jax.evaluation.results import TRANSDUCTIVE_NOTE, estimate, format_method
from ifr_jax.methods.registry import REVISION, complete_method
from ifr_jax.reporting.sections import DatasetResults, Section

_WARNING_MARK = "†"
_TIE_DECIMALS = 10
_PAPERS_HIGH_RATE, _PAPERS_LOW_RATE = 1.0, 0.1
_PAPERS_PREPROCESSING = {"image_size": 84, "interpolation": "aligned", "mean": [0.5] * 3, "std": [0.5] * 3}


class Cell(NamedTuple):
    """A fraction with its 95% interval, or a rank. `source` is set only if the figure is quoted."""

    mean: float
    ci95: float | None = None
    source: str | None = None


class Column(NamedTuple):
    """A method's own figures, their differences from a baseline's, or the paper's."""

    method: str
    baseline: str | None = None
    quoted: bool = False


class Row(NamedTuple):
    """One dataset, or a summary of several. A column without a figure has no cell.

    Attributes:
        kind: "dataset", "average" or "rank".
        warnings: Those of every dataset that the row covers.
    """

    kind: str
    name: str
    cells: Mapping[Column, Cell]
    warnings: Sequence[str]
    seen: bool | None = None
    episodes: int | None = None
    planned: int | None = None

    @property
    def label(self) -> str:
        label = self.name
        if self.kind == "dataset" and self.seen:
            label += " (seen)"
        if self.warnings:
            label += _WARNING_MARK
        return label


class Table(NamedTuple):
    """One table of a section. Its `kind` is "accuracy", "difference" or "published"."""

    kind: str
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    notes: Sequence[str]
    transductive: Container[str] = ()

    def heading(self, column: Column) -> str:
        names = [name for name in (column.method, column.baseline) if name is not None]
        heading = " - ".join(format_method(name, self.transductive) for name in names)
        return f"{heading} (quoted)" if column.quoted else heading


def accuracy_table(section: Section) -> Table:
    """Returns each method's accuracy, then its averages and its average rank."""
    columns = [Column(method) for method in section.methods]
    rows = _rows(section, columns, section.datasets)
    complete = [row for row in rows if row.kind == "dataset" and len(row.cells) == len(columns)]
    if complete and len(columns) > 1 and len(section.datasets) > 1:
        means = np.round([[row.cells[column].mean for column in columns] for row in complete], _TIE_DECIMALS)
        ranks = rankdata(-means, axis=1).mean(axis=0)  # Ties share the mean of their ranks.
        cells = {column: Cell(float(rank)) for column, rank in zip(columns, ranks, strict=True)}
        rows.append(Row("rank", f"Average rank ({_count(complete)})", cells, _warnings(complete)))
    return _table(section, "accuracy", "Accuracy (%) with 95% intervals", columns, rows)


def difference_table(section: Section, baseline: str) -> Table:
    """Returns how far each other method is above the baseline, on the same episodes."""
    columns = [Column(method, baseline) for method in section.methods if method != baseline]
    rows = _rows(section, columns, section.datasets)
    return _table(section, "difference", "Paired differences (points) with 95% intervals", columns, rows)


def published_table(section: Section) -> Table:
    """Returns the paper's figures, each beside ours. The table has no columns if none describes this experiment."""
    quotes = {m: [_quote(section, dataset, m) for dataset in section.datasets] for m in section.methods}
    sources = {m: sorted({q.source for q in found if q and q.source}) for m, found in quotes.items() if any(found)}
    columns = [Column(method, quoted=quoted) for method in sources for quoted in (False, True)]
    datasets = [d for i, d in enumerate(section.datasets) if any(found[i] for found in quotes.values())]
    rows = _rows(section, columns, datasets)
    origin = (
        "They are the IFR paper's, from other episodes and URL's own checkpoints; whether these are the same weights "
        "is not checked. A quoted average is the mean of its column."
        if section.config["protocol"] == "standard"
        else "They are from other episodes; how the weights were trained, and which images these are, is not checked."
    )
    notes = [
        f"Quoted figures were not measured here. {origin}",
        " ".join(f"Quoted for {method}: {'; '.join(found)}." for method, found in sources.items()),
    ]
    caption = "Accuracy (%) beside the published figures"
    return Table("published", caption, columns, rows, [*notes, *_notes(rows, columns)])


def dataset_row(section: Section, dataset: DatasetResults, cells: Mapping[Column, Cell], episodes: int) -> Row:
    """Returns a row that carries the dataset's name, its warning and whether it was seen."""
    warnings = [f"{dataset.name}: {dataset.record['warning']}"] if dataset.record["warning"] else []
    return Row("dataset", dataset.name, cells, warnings, section.is_seen(dataset), episodes, dataset.planned)


def footnotes(rows: Sequence[Row]) -> list[str]:
    """Returns the warnings that these rows' marks refer to."""
    return [f"{_WARNING_MARK} {warning}" for warning in _warnings(rows)]


def _table(section: Section, kind: str, caption: str, columns: Sequence[Column], rows: Sequence[Row]) -> Table:
    marked = [TRANSDUCTIVE_NOTE] if section.transductive else []
    notes = [*marked, *section.searches.values(), *_notes(rows, columns)]
    return Table(kind, caption, columns, rows, notes, section.transductive)


def _rows(section: Section, columns: Sequence[Column], datasets: Sequence[DatasetResults]) -> list[Row]:
    """Returns a row for each dataset, and then the averages over those that have every column."""
    rows, complete = [], []
    for dataset in datasets:
        paired = {method: sample for (method, _), sample in dataset.paired_accuracies().items()}
        samples, cells = {}, {}
        for column in columns:
            if column.quoted:
                if found := _quote(section, dataset, column.method):
                    cells[column] = found
            elif column.method in paired and (column.baseline is None or column.baseline in paired):
                samples[column] = paired[column.method] - (0 if column.baseline is None else paired[column.baseline])
                cells[column] = Cell(**estimate([samples[column]]))
        rows.append(dataset_row(section, dataset, cells, min(map(len, paired.values()), default=0)))
        if len(cells) == len(columns):
            complete.append((rows[-1], samples))

    seen, unseen = ([pair for pair in complete if pair[0].seen is wanted] for wanted in (True, False))
    if seen and unseen:
        rows += [_average("Average seen", columns, seen), _average("Average unseen", columns, unseen)]
    if complete and len(datasets) > 1:
        rows.append(_average("Average", columns, complete))
    return rows


def _average(name: str, columns: Sequence[Column], datasets: Sequence[tuple[Row, Mapping[Column, np.ndarray]]]) -> Row:
    """Averages datasets, each given as its row and its episodes' values by column."""
    rows, cells = [row for row, _ in datasets], {}
    for column in columns:
        if column.quoted:
            mean = float(np.mean([row.cells[column].mean for row in rows]))
            cells[column] = Cell(mean, source="Mean of the quoted figures")
        else:
            cells[column] = Cell(**estimate([samples[column] for _, samples in datasets]))
    return Row("average", f"{name} ({_count(rows)})", cells, _warnings(rows))


def _count(rows: Sequence[Row]) -> str:
    return "1 dataset" if len(rows) == 1 else f"{len(rows)} datasets"


def _warnings(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(warning for row in rows for warning in row.warnings))


def _notes(rows: Sequence[Row], columns: Sequence[Column]) -> list[str]:
    gaps = [row.name for row in rows if len(row.cells) < len(columns)]
    left_out = [f"Left out of the averages, since a column has no figure: {', '.join(gaps)}."] if gaps else []
    return [*footnotes(rows), *left_out]


@functools.cache
def paper() -> dict[str, Any]:
    """Returns the contents of `published.toml`."""
    return tomllib.loads((importlib.resources.files(__package__) / "published.toml").read_text(encoding="utf-8"))


def _quote(section: Section, dataset: DatasetResults, method: str) -> Cell | None:
    """Returns the published figure for this protocol, backbone, dataset and method's settings, if there is one."""
    is_usual = [section.config[key] for key in ("queries", "split", "names")] == ["balanced", "test", False]
    if not is_usual or dataset.record["warning"] or method not in dataset.settings:
        return None
    quote = _quote_ifr if section.config["protocol"] == "standard" else _quote_reproduced
    return quote(section, dataset, method)


def _quote_reproduced(section: Section, dataset: DatasetResults, method: str) -> Cell | None:
    """Looks among the figures that the `reproduce` configs are compared with."""
    settings, preprocessing = dataset.settings[method], section.experiment["preprocessing"] or {}
    for entry in paper()["reproduced"]:
        if (
            section.config["protocol"] in entry["figures"]
            and settings == complete_method({"method": entry["method"], REVISION: settings[REVISION]})
            and re.search(entry["dataset"], f"{dataset.given_name}: {dataset.record['description']}")
            and re.search(entry["backbone"], f"{section.config['backbone']}: {section.experiment['network']}")
            and all(preprocessing.get(key) == value for key, value in entry["preprocessing"].items())
        ):
            return Cell(entry["figures"][section.config["protocol"]] / 100, source=entry["source"])
    return None


def _quote_ifr(section: Section, dataset: DatasetResults, method: str) -> Cell | None:
    directory, preprocessing = dataset.record["meta_dataset"], section.experiment["preprocessing"]
    if directory not in paper()["datasets"] or any(preprocessing.get(k) != v for k, v in _PAPERS_PREPROCESSING.items()):
        return None

    directories = {other.given_name: other.record["meta_dataset"] for other in section.datasets}
    trained_on = {directories.get(name) or name for name in section.trained_on}
    for column in paper()["columns"]:
        their_training = set(column.get("trained_on", paper()["training_datasets"]))
        settings = _papers_settings(column, directory, seen=directory in their_training)
        if trained_on == their_training and _canonical(settings) == _canonical(dataset.settings[method]):
            figure = column["figures"].split()[paper()["datasets"].index(directory)]
            if figure != "-":
                mean, ci95 = (float(number) / 100 for number in figure.split("±"))
                return Cell(mean, ci95, f"Table {column['table']}, {column['heading']}")
    return None


def _papers_settings(column: Mapping[str, Any], directory: str, seen: bool) -> dict[str, Any]:
    """Describes the method of one of the paper's columns, on the dataset with this name in Meta-Dataset."""
    kind = column["method"]
    high_rate = not seen if kind == "url" else directory in ("traffic_sign", "mnist")
    rate = _PAPERS_HIGH_RATE if high_rate else _PAPERS_LOW_RATE
    settings = {"method": kind, "learning_rate": rate, **paper()["defaults"][kind], **column.get("settings", {})}
    return complete_method(settings)  # A field that the paper lacks has its default.


def _canonical(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Removes what the paper does not fix: the order of augmentations, IFR's shortcut, and our revision."""
    attention = "auto" if settings.get("attention") == "dense" else settings.get("attention")
    augmentations = sorted(settings.get("augmentations", []))
    return {**settings, "attention": attention, "augmentations": augmentations, REVISION: None}
