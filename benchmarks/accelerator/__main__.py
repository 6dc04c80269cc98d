"""Checks parity with PyTorch, and then times embedding, a small Table 1 from end to end, and the methods.

It downloads nothing, runs on whatever device JAX finds, and prints Markdown. The exit status is 1 if a row fails or is
outside its tolerance. Rows that are skipped for time are listed, and leave it at 0.
"""

import argparse
import contextlib
import functools
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.accelerator import report
from benchmarks.accelerator.report import Row
from benchmarks.accelerator.supervisor import Supervisor, create_measurer

_MINUTES = 8.0
_WORKING_SHARE = 0.98  # Of the time. The rest is for stopping the worker and deleting its files.
_ROW_SHARE = 0.35  # The most that one row may take.

_TABLE_SHARES = {report.PARITY: 0.25, report.IMAGES: 0.2, report.TABLE_1: 0.25, report.EPISODES: 0.3}
"""Of the time. What a table leaves unused goes to those after it."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    start, flags = time.time(), _parse(argv)
    budget = 60 * flags.minutes * _WORKING_SHARE
    deadline, rows = start + budget, []
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ifr_jax_benchmark"))
        create = functools.partial(create_measurer, Path(scratch), flags.tiny)
        supervisor = Supervisor(create, deadline, _ROW_SHARE * budget)
        stack.callback(supervisor.close)
        try:
            description = supervisor.describe()
        except (TimeoutError, ChildProcessError) as error:
            print(f"The benchmark could not start: {error}.", file=sys.stderr)
            return 1
        print(report.heading(description), flush=True)
        for row in _print_tables(supervisor, description, flags, deadline):
            rows.append(row)
            if flags.json:
                flags.json.write_text(report.as_json(description, rows, time.time() - start))
    print(report.summary(rows, time.time() - start))
    return int(any(row.status in (report.MISMATCHED, report.FAILED) for row in rows))


def _print_tables(
    supervisor: Supervisor, description: Mapping[str, Any], flags: argparse.Namespace, deadline: float
) -> Iterator[Row]:
    is_cpu = description["hardware"]["platform"] == "cpu"
    tables = report.plan(flags.only, flags.precisions, is_cpu=is_cpu)
    shares = {table: _TABLE_SHARES[table] for table in tables}
    for table, its_cases in tables.items():
        share_of_rest = shares[table] / sum(shares.values())
        del shares[table]
        last_start = time.time() + share_of_rest * (deadline - time.time())
        print(report.table_head(table, description), flush=True)
        for row in supervisor.rows(its_cases, last_start):
            print(report.table_row(row), flush=True)
            yield row


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="the most that the run takes (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to keep the figures too, after every row")
    parser.add_argument("--only", nargs="+", choices=report.SUBJECTS, metavar="NAME", help="of %(choices)s")
    parser.add_argument("--precisions", nargs="+", choices=report.PRECISIONS)
    parser.add_argument("--all", action="store_true", help="every row, and not the main ones; raise --minutes too")
    parser.add_argument("--tiny", action="store_true", help="small networks and little work, to test the command")
    flags = parser.parse_args(argv)
    flags.only = flags.only or (report.SUBJECTS if flags.all else report.MAIN_SUBJECTS)
    flags.precisions = flags.precisions or (report.PRECISIONS if flags.all else report.MAIN_PRECISIONS)
    if not 0 < flags.minutes < math.inf:
        parser.error("--minutes must be a number above 0")
    if flags.json and (flags.json.is_dir() or not flags.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    if not report.plan(flags.only, flags.precisions, is_cpu=False):
        parser.error("only backbones run in bfloat16; add one to --only, or another precision to --precisions")
    return flags


if __name__ == "__main__":
    sys.exit(main())
