"""`ifr fit` and `ifr predict`."""

import io
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np

from ifr_jax.classifier.estimator import Classifier
from ifr_jax.classifier.inputs import file_source, files_at
from ifr_jax.classifier.labelling import label_stream
from ifr_jax.classifier.saving import FORMAT
from ifr_jax.cli.predictions import start_csv, write_json
from ifr_jax.data.sources.source_options import SourceOptions, without_options
from ifr_jax.errors import InputError, check_integer
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.storage.locks import sole_writer
from ifr_jax.storage.paths import standard_spelling
from ifr_jax.storage.series import check_series
from ifr_jax.text import spelled_out


def fit(arguments: Namespace) -> None:
    folder = without_options(arguments.folder)
    flags = SourceOptions.among(arguments)
    if arguments.output.resolve().is_relative_to(Path(standard_spelling(folder)).expanduser().resolve()):
        raise InputError(f"{arguments.output} is inside {folder} and would count as a class; choose another.")
    check_series(FORMAT, arguments.output)
    cache_programs()
    classifier = Classifier(
        arguments.method,
        arguments.backbone,
        image_size=arguments.image_size,
        pooling=arguments.pooling,
        names=arguments.names,
        seed=arguments.seed,
    )
    with sole_writer(arguments.output):
        classifier.fit(arguments.folder + flags.suffix, unlabelled=arguments.unlabelled).save(arguments.output)
    print(f"{classifier.report_}\n\nWrote {arguments.output}.")


def predict(arguments: Namespace) -> int:
    check_integer("--top-k", arguments.top_k, minimum=1)
    cache_programs()
    model = Classifier.load(arguments.model).model_
    classes = model.classes.tolist()
    with activity("listing the images"):  # Once, so that a file that then vanishes is still counted.
        listed = [found for path in arguments.paths for found in files_at(path)]
    top_k, total, failures = min(arguments.top_k, len(classes)), len(listed), 0
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    write = start_csv(top_k, arguments.bom) if arguments.format == "csv" else write_json

    with progress_bar("labelling", total, "image", delay=2) as bar:
        for path, probabilities in label_stream(model, map(file_source, listed)):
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
