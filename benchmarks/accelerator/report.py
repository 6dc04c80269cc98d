"""The rows of the benchmark, and their report: Markdown that is printed a row at a time, and the same as JSON."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

PARITY, IMAGES, TABLE_1, EPISODES = "parity", "images", "table1", "episodes"
PASSED, MISMATCHED, FAILED, SKIPPED = "ok", "mismatch", "failed", "skipped"

BACKBONES = ("resnet18", "vit", "swin")
WITH_RIVAL = ("ncc", "url", "ifr", "pyramid", "copa", "fewture", "ifr_dense", "ifr_release", "tsa")
WITHOUT_RIVAL = (
    *("simpleshot", "probe", "mahalanobis", "bd_cspn", "laplacian_shot", "tim", "alpha_tim", "pt_map", "paddle"),
    *("pyramid_pool", "dipa", "finetune", "copa_tsa"),
    *("protonet", "matching", "r2d2", "frn", "feat", "anil", "maml"),
)
"""These run only at full precision, and are checked against our own answers on the host's CPU."""

METHODS = (*WITH_RIVAL, *WITHOUT_RIVAL)
PRECISIONS = ("highest", "mixed", "bfloat16", "tf32")

SUBJECTS = (*BACKBONES, TABLE_1, *METHODS)
MAIN_SUBJECTS = ("resnet18", "vit", TABLE_1, "ncc", "url", "ifr", "pyramid", "fewture", "ifr_dense")
MAIN_PRECISIONS = ("highest", "mixed")
"""What runs unless more is asked for."""

SLOWEST = ("tsa", "dipa", "finetune", "copa_tsa", "maml")  # To compile and to run, by far.

_UNTIMED_ON_CPU = {PARITY: (), IMAGES: ("tf32",), TABLE_1: (), EPISODES: ("tf32", "mixed")}

Figures: TypeAlias = dict[str, Any]


class Case(NamedTuple):
    """One row to measure: a backbone or a method, at one precision, for one of the tables."""

    table: str
    subject: str
    precision: str


class Row(NamedTuple):
    """How a case ended. One that failed has the figures that were measured before it did."""

    case: Case
    status: str
    figures: Figures
    reason: str = ""


def plan(subjects: Collection[str], precisions: Collection[str], *, is_cpu: bool) -> dict[str, list[Case]]:
    """Returns each table's cases. A CPU checks every precision, but times only those that change its work."""

    def cases(table: str, candidates: tuple[str, ...]) -> list[Case]:
        every = [Case(table, subject, precision) for precision in PRECISIONS for subject in candidates]
        chosen = [case for case in every if case.subject in subjects and case.precision in precisions]
        possible = [case for case in chosen if case.subject in BACKBONES or case.precision != "bfloat16"]
        possible = [
            case for case in possible if case.subject not in (*WITHOUT_RIVAL, TABLE_1) or case.precision == "highest"
        ]
        useful = [case for case in possible if not (is_cpu and case.precision in _UNTIMED_ON_CPU[table])]
        return sorted(useful, key=_can_wait)

    candidates = {PARITY: (*BACKBONES, *METHODS), IMAGES: BACKBONES, TABLE_1: (TABLE_1,), EPISODES: METHODS}
    return {table: found for table in candidates if (found := cases(table, candidates[table]))}


def _can_wait(case: Case) -> bool:
    return case.subject in SLOWEST and (case.precision != "highest" or case.subject in WITHOUT_RIVAL)


_SIGNIFICANT_DIGITS = 3
_RATE = "rate"  # In place of a format: with significant digits, and never an exponent.


class _Column(NamedTuple):
    title: str
    figure: str
    form: str = _RATE


class _Table(NamedTuple):
    """A caption is filled in from the worker's description."""

    title: str
    subject: str
    caption: str
    columns: tuple[_Column, ...]


_COMPILATION = _Column("Compilation (s)", "compile_seconds", ".1f")
_STEPS = _Column("Steps", "steps", "d")
_AGAINST_PYTORCH = _Column("ifr_jax", "ours"), _Column("PyTorch", "pytorch"), _Column("Ratio", "ratio")

_TABLES = {
    PARITY: _Table(
        "Parity",
        "Backbone or method",
        "The error is |ours - reference| / |reference|, of a backbone's maps, or of a small episode's logits less each "
        "query's mean. The reference is PyTorch in full float32; or for a method that PyTorch is not timed on, our own "
        "answer on the host's CPU, which checks nothing on a CPU. Rows compile {checks_at_once} at a time. A backbone "
        "is compiled here for the next table too.",
        (_STEPS, _Column("Error", "error", ".1e"), _Column("Tolerance", "tolerance", ".0e"), _COMPILATION),
    ),
    IMAGES: _Table(
        "Images a second",
        "Backbone",
        "Both sides go from resized bytes on the host to vectors on the host, in batches of the same size. From JPEG "
        "is our whole input path: files of {photograph[0]} x {photograph[1]} px are read, hashed, decoded, resized and "
        "embedded into an empty cache. PyTorch has its TF32 flags on except at `highest`, and bfloat16 autocast at "
        "`mixed` and `bfloat16`.",
        (_Column("Batch", "batch_size", "d"), *_AGAINST_PYTORCH, _Column("ifr_jax from JPEG", "from_files")),
    ),
    TABLE_1: _Table(
        "A small Table 1",
        "Run",
        "One call of `evaluate` with URL and IFR on URL's ResNet-18, from empty caches, on synthetic JPEGs in "
        "Meta-Dataset's records: photographs, and icons of 32 px. The times include starting the decoding workers, and "
        "compiling. Busy is the share of the wall time with a call of a method in flight.",
        (
            *(_Column(name.capitalize(), name, ",d") for name in ("datasets", "images", "episodes", "workers")),
            _Column("Path", "path", "s"),
            _Column("Time (s)", "seconds", ".1f"),
            _Column("Embedding (s)", "embedding_seconds", ".1f"),
            _Column("Busy", "busy_share", ".0%"),
            _COMPILATION,
        ),
    ),
    EPISODES: _Table(
        "Episodes a second",
        "Method",
        "{episode[ways]}-way {episode[shots]}-shot episodes with {episode[queries]} queries a class, on "
        "`{head_backbone}`, or for `dipa` on `vit`. Ours is a whole call of `evaluate` with warm caches, set-up "
        "included. PyTorch only fits "
        "and predicts, one episode at a time, on features that are on the device already. Its `ifr` is always dense, "
        "so `ifr_dense` is the like-for-like row; its `pyramid` has no autocast. Busy is the share of our wall time "
        "with a call in flight, which is not the device's utilisation. Compilation is summed over the programs that "
        "warming up added.",
        (
            _STEPS,
            _Column("Path", "path", "s"),
            _Column("Episodes", "episodes", "d"),
            *_AGAINST_PYTORCH,
            _Column("Busy", "busy_share", ".0%"),
            _Column("ifr_jax while busy", "while_busy"),
            _COMPILATION,
        ),
    ),
}


def heading(description: Mapping[str, Any]) -> str:
    """Names the device, the software and the work."""
    hardware = description["hardware"]
    versions = ", ".join(f"{package} {version}" for package, version in description["versions"].items())
    backbones = "; ".join(f"`{name}` is {what}" for name, what in description["backbones"].items())
    facts = [
        f"Devices: {hardware['num_devices']} {hardware['platform'].upper()}, "
        f"on a host with {hardware['cpu_cores']} {hardware['machine']} cores.",
        f"Versions: {versions}.",
        f"Size `{description['size']}`, policy `{description['policy']}`. Weights and images are synthetic.",
        f"{backbones}.",
        *description["notes"],
    ]
    return "\n".join([f"# ifr_jax on {hardware['device']}", "", *(f"- {fact}" for fact in facts)])


def table_head(name: str, description: Mapping[str, Any]) -> str:
    """Returns all of a table that comes before its first row."""
    table = _TABLES[name]
    titles = _line([table.subject, "Precision", *(column.title for column in table.columns), "Result"])
    rule = _line(["---", "---", *("--:" for _ in table.columns), "---"])
    return "\n".join(["", f"## {table.title}", "", table.caption.format_map(description), "", titles, rule])


def table_row(row: Row) -> str:
    cells = [_cell(row.figures.get(column.figure), column.form) for column in _TABLES[row.case.table].columns]
    result = f"{row.status}: {row.reason}" if row.reason else row.status
    return _line([f"`{row.case.subject}`", row.case.precision, *cells, result.replace("|", r"\|")])


def summary(rows: Sequence[Row], seconds: float) -> str:
    """Counts the rows that passed, and names the others."""
    num_passed = sum(row.status == PASSED for row in rows)
    lines = ["", "## Summary", "", f"- {num_passed} of {len(rows)} rows passed, in {seconds:.0f} s."]
    for status, title in {MISMATCHED: "Parity failed", FAILED: "Failed", SKIPPED: "Skipped for time"}.items():
        cases = [row.case for row in rows if row.status == status]
        if cases:
            names = ", ".join(f"`{subject}` at {precision} ({table})" for table, subject, precision in cases)
            lines.append(f"- {title}: {names}.")
    if any(row.status == SKIPPED for row in rows):
        lines.append("- To fill those in, raise `--minutes`, or choose rows with `--only` and `--precisions`.")
    return "\n".join(lines)


def as_json(description: Mapping[str, Any], rows: Sequence[Row], seconds: float) -> str:
    """A figure that is not finite becomes null."""

    def entry(row: Row) -> dict[str, Any]:
        figures = {name: value if _is_finite(value) else None for name, value in row.figures.items()}
        return {**row.case._asdict(), "status": row.status, "reason": row.reason, **figures}

    return json.dumps({**description, "seconds": seconds, "rows": list(map(entry, rows))}, indent=2) + "\n"


def _is_finite(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(value: Any, form: str) -> str:
    if value is None:
        return ""
    if form != _RATE:
        return format(value, form)
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(value))
    return f"{value:,.{max(0, decimals)}f}"
