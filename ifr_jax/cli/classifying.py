"""`ifr fit` and `ifr predict`."""

import csv
import io
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.classifier.estimator import Classifier
from ifr_jax.classifier.inputs import sources
from ifr_jax.classifier.saving import FORMAT
from ifr_jax.cli.compilation import cache_programs
from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.core.text import as_text, spelled_out
from ifr_jax.features.execution import progress_bar

_Writer = Callable[[str, list[tuple[Any, float]]], object]


def fit(arguments: Namespace) -> None:
    if arguments.output.resolve().is_relative_to(Path(arguments.folder).expanduser().resolve()):
        raise InputError(f"{arguments.output} is inside {arguments.folder} and would count as a class; choose another.")
    FORMAT.check_series(arguments.output)
    cache_programs()
    classifier = Classifier(arguments.method, arguments.backbone, image_size=arguments.image_size, seed=arguments.seed)
    classifier.fit(arguments.folder).save(arguments.output)
    print(f"{classifier.report_}\n\nWrote {arguments.output}.")


def predict(arguments: Namespace) -> int:
    check_integer("--top-k", arguments.top_k, minimum=1)
    cache_programs()
    model = Classifier.load(arguments.model).model_
    classes = model.classes.tolist()
    top_k, total, failures = min(arguments.top_k, len(classes)), sum(1 for _ in sources(arguments.paths)), 0
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    write = _csv_writer(top_k, arguments.bom) if arguments.format == "csv" else _write_json

    with progress_bar("labelling", total, "image", delay=2) as bar:
        for path, probabilities in model.stream(sources(arguments.paths)):
            if isinstance(probabilities, InputError):
                bar.write(f"ifr: {spelled_out(str(probabilities))}", file=sys.stderr)
                failures += 1
            else:
                best = np.argsort(-probabilities, kind="stable")[:top_k]
                if sys.stdout.isatty():
                    bar.clear()
                write(path, [(classes[k], round(float(probabilities[k]), 6)) for k in best])
                sys.stdout.flush()
            bar.update()
    if failures:
        print(f"ifr: {failures:,} of {total:,} could not be read; the rest are labelled.", file=sys.stderr)
    return 1 if failures else 0


def _csv_writer(top_k: int, bom: bool) -> _Writer:
    """Prints the header, and returns what prints a row."""
    sys.stdout.write("\N{BYTE ORDER MARK}" * bom)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    quoting = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    writer.writerow(["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))])

    def write(path: str, best: list[tuple[Any, float]]) -> None:
        row = [as_text(path), *(as_text(cell) for pair in best for cell in pair)]
        # A spreadsheet may split at these too, and a formula could start after one.
        (quoting if set("\r\t;") & set("".join(map(str, row))) else writer).writerow(row)

    return write


def _write_json(path: str, best: list[tuple[Any, float]]) -> None:
    top = [{"label": label, "probability": probability} for label, probability in best]
    print(json.dumps({"path": path, **top[0]} | ({"top": top} if len(top) > 1 else {}), default=repr))
