"""`ifr evaluate`, `ifr report`, `ifr embed` and `ifr convert`, and how a config's keys become an `EvalConfig`."""

import contextlib
import functools
import logging
import os
import typing
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.hub import SHORT_NAMES
from ifr_jax.backbones.joint import PLUS, split_name
from ifr_jax.backbones.loading import DEFAULT_BACKBONE, load_backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.config import convert, convert_section, load_config
from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.data.sources import is_path
from ifr_jax.data.sources.options import SourceOptions
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.config import EvalConfig
from ifr_jax.evaluation.evaluate import check_ahead, run_evaluation
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.methods.registry import METHODS, describe_method, is_folder_name, load
from ifr_jax.runtime import hosts
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.storage import files
from ifr_jax.storage.files import as_path, scheme_of
from ifr_jax.storage.folders import reserving

_READ_HERE = ("datasets", "methods", "backbone", "preprocessing", "per_dataset", "grid", "validation")
_ONLY_IN_CONFIGS = ("data_dir", "weights_dir", "variants", "sweep", "runs")
_PASSED_ON = {
    key: annotation
    for key, annotation in typing.get_type_hints(EvalConfig).items()
    if key not in (*_READ_HERE, "workdir", "overwrite", "searches", "is_search")
}
"""Every other argument of `evaluate` is a key, of the type that `EvalConfig` gives it."""

_log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> None:
    """Evaluates and prints. Each run of a sweep has a subfolder of the work folder."""
    hosts.connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            sweep, workdir, runs = load_config(arguments.config, arguments.flags), as_path(arguments.workdir), {}
            for run, settings in sweep.items():
                with naming_run(run):
                    runs[run] = EvalConfig.of(
                        **evaluation_arguments(settings), workdir=workdir / run, overwrite=arguments.overwrite
                    )
                stack.enter_context(hold_workdir(workdir / run))
            first, *later = runs
            cache_programs(runs[first].cache_dir)
            for run in later:  # So that the last run's data or weights are not found missing days from now.
                with naming_run(run):
                    check_ahead(runs[run])

        for run, config in runs.items():
            evaluation = run_evaluation(config)
            if jax.process_index() == 0:
                print(f"Run {run}\n\n{evaluation}\n" if run else evaluation, flush=True)


def report(arguments: Namespace) -> None:
    from ifr_jax.reporting.report import write_report  # The other commands need not wait for matplotlib.

    print(write_report(arguments.folders, arguments.output, arguments.baseline, arguments.overwrite))


def embed(arguments: Namespace) -> None:
    from ifr_jax.embedding import write_embeddings

    source = arguments.source + SourceOptions.among(arguments).suffix
    if arguments.no_labels and (source != arguments.source or arguments.split):
        raise InputError("--no-labels reads every image of a folder; leave out --split and the flags for labels.")
    fields = dict(flag.partition("=")[::2] for flag in arguments.preprocessing)
    preprocessing = convert_section(Preprocessing(), "preprocessing", fields)
    cache_programs()
    shapes = write_embeddings(
        arguments.output,
        [source] if arguments.no_labels else source,
        DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone,
        arguments.image_size,
        preprocessing,
        arguments.pooling,
        arguments.split or "test",
        arguments.overwrite,
    )
    print(f"Wrote {arguments.output}: {', '.join(f'{name} {list(shape)}' for name, shape in shapes.items())}.")


def convert_weights(arguments: Namespace) -> None:
    with reserving(arguments.output):
        backbone = load_backbone(arguments.checkpoint, image_size=arguments.image_size)
        write_converted(backbone, arguments.output)
    size = backbone.preprocessing.image_size
    learned = "" if backbone.temperature is None else f", with temperature {backbone.temperature:.4g}"
    print(f"Wrote {arguments.output}: {backbone.architecture}, for {size} px images{learned}.")


def evaluation_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of `evaluate`, apart from `workdir`."""
    own_keys = [*_READ_HERE, *_PASSED_ON, *_ONLY_IN_CONFIGS]
    if clashes := METHODS.keys() & own_keys:
        raise InputError(f"Method {min(clashes)} has the name of a config key; register it under another.")
    for key in settings:
        check_choice("config key", key, [*own_keys, *METHODS])

    known, names = _methods(settings, {}, ""), convert(tuple, "methods", settings["methods"])
    for name in names:
        check_choice("method", name, known)
        if name in METHODS and name in settings["variants"]:
            _log.warning(
                "Here %s is your variant, and not the method of that name; rename it to tell them apart.", name
            )

    per_dataset = {}
    for dataset, sections in convert(dict, "per_dataset", settings["per_dataset"]).items():
        for name in convert(dict, f"per_dataset.{dataset}", sections):
            check_choice(f"method in per_dataset.{dataset}:", name, known)
        own = _methods(settings, sections, f"per_dataset.{dataset}.")
        changed = (name for name in names if describe_method(own[name]) != describe_method(known[name]))
        per_dataset[dataset] = {name: own[name] for name in changed}

    backbone = settings["backbone"]
    return {
        "datasets": [resolve(settings, "data_dir", dataset) for dataset in _datasets(settings["datasets"])],
        "backbone": backbone if isinstance(backbone, nnx.Module) else resolve_backbone(settings),
        "preprocessing": convert_section(Preprocessing(), "preprocessing", settings["preprocessing"]),
        "methods": {name: known[name] for name in names},
        "per_dataset": per_dataset,
        "grid": _grid(settings["grid"], {name: known[name] for name in names}),
        "validation": [resolve(settings, "data_dir", dataset) for dataset in _datasets(settings["validation"])],
        **{
            key: None if settings[key] is None else convert(kind, key, settings[key])
            for key, kind in _PASSED_ON.items()
        },
    }


@contextlib.contextmanager
def naming_run(run: str) -> Iterator[None]:
    """Says which run of a sweep a mistake is in. A config without a sweep has one run, with no name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In run {run}: {error}" if run else str(error)) from error


def _methods(settings: Mapping[str, Any], sections: Mapping[str, Any], prefix: str) -> dict[str, Method]:
    """Returns every method and variant by name. A variant hides a method of its name.

    `sections` has any settings for one dataset, and `prefix` is the start of their keys, for messages.
    """
    plain, variants = {}, convert(dict, "variants", settings["variants"])
    for name, cls in METHODS.items():
        general = with_fields(cls(), name, settings.get(name, {}))
        plain[name] = general if name in variants else with_fields(general, prefix + name, sections.get(name, {}))
    methods = dict(plain)
    for name in convert(tuple, "methods", settings["methods"]):
        if is_folder_name(name) and name not in variants:
            methods[name] = load(name)
    for name, section in variants.items():
        key = f"variants.{name}"
        fields = {"method": section} if isinstance(section, Method) else dict(convert(dict, key, section))
        kind: Any = fields.pop("method", None)
        if is_folder_name(kind):
            kind = load(kind)
        elif not isinstance(kind, Method):
            check_choice(f"{key}.method", kind, METHODS)
        variant = with_fields(kind if isinstance(kind, Method) else plain[kind], key, fields)
        methods[name] = with_fields(variant, prefix + name, sections.get(name, {}))
    return methods


def _grid(sections: Any, methods: Mapping[str, Method]) -> dict[str, dict[str, list[Any]]]:
    """Returns the values to try, each as the type of its field."""
    grid: dict[str, dict[str, list[Any]]] = {}
    for name, section in convert(dict, "grid", sections).items():
        check_choice("method in the grid:", name, methods)
        grid[name], key = {}, f"grid.{name}"
        for field, given in convert(dict, key, section).items():
            values = convert(tuple, key, given) if isinstance(given, str) else np.asarray(given, object).tolist()
            values = values if isinstance(values, list | tuple) else [values]
            grid[name][field] = [convert_section(methods[name], key, {field: value})[field] for value in values]
    return grid


def _datasets(value: Any) -> tuple[str, ...]:
    """Splits at commas, unless they are part of the name of one folder or file."""
    is_one_path = isinstance(value, str) and os.path.exists(os.path.expanduser(value))
    return (value,) if is_one_path else convert(tuple, "datasets", value)


def resolve(settings: Mapping[str, Any], root_key: str, location: Any) -> str:
    """Resolves a relative path under the folder that this key names, if it names one."""
    location = convert(str, "backbone" if root_key == "weights_dir" else "datasets", location)
    root = settings[root_key] and as_path(convert(str, root_key, settings[root_key]))
    is_relative = is_path(location) and not (os.path.isabs(os.path.expanduser(location)) or scheme_of(location))
    if not (root and is_relative):
        return location
    is_name = root_key == "weights_dir" and location in SHORT_NAMES and files.kind(root / location) is None
    return location if is_name else str(root / location)


def resolve_backbone(settings: Mapping[str, Any]) -> str:
    """Resolves the backbone under `weights_dir`, or each member of a joint one."""
    locate = functools.partial(resolve, settings, "weights_dir")
    return PLUS.join(map(locate, split_name(convert(str, "backbone", settings["backbone"]), locate)))


def with_fields(method: Method, key: str, section: Any) -> Method:
    """Returns the method with the values of a config's section."""
    values = convert_section(method, key, section)
    try:
        method = method.replace(**values)
        check_hyperparameters(method)
    except InputError as error:
        raise InputError(f"In config section {key}: {error}") from None
    return method
