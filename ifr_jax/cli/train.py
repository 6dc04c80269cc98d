"""`ifr train`: from a config, of which every key is checked, to an objective, a backbone and a plan."""

import contextlib
import dataclasses
import logging
import math
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ifr_jax.backbones.contract import POOLINGS, Backbone
from ifr_jax.backbones.joint import check_trainable
from ifr_jax.backbones.loading import DEFAULT_BACKBONE, load_backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import create, trainable_architectures
from ifr_jax.cli.config import convert, convert_section, load_config
from ifr_jax.cli.evaluate import naming_run, resolve, resolve_backbone, with_fields
from ifr_jax.data.episode_lists import open_sampler
from ifr_jax.data.sampler import BALANCED
from ifr_jax.data.sources import locate
from ifr_jax.data.sources.feature_files import is_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.methods.registry import METHODS, is_folder_name, load
from ifr_jax.runtime import hosts
from ifr_jax.runtime.compilation import cache_programs, draw_weights
from ifr_jax.runtime.devices import if_exhausted_lower
from ifr_jax.runtime.hosts import connect
from ifr_jax.storage.files import local_path
from ifr_jax.training import loop
from ifr_jax.training.checkpoints import claim_evaluation_config, read_snapshot
from ifr_jax.training.data import fingerprint
from ifr_jax.training.distillation import Distillation
from ifr_jax.training.meta import Meta
from ifr_jax.training.objective import Objective, Plan, Run
from ifr_jax.training.self_supervised import SelfSupervised
from ifr_jax.training.supervised import Supervised

OBJECTIVES: dict[str, Any] = {
    "supervised": Supervised,
    "distillation": Distillation,
    "self_supervised": SelfSupervised,
    "meta": Meta,
}
_OTHERS = ("objective", "data_dir", "weights_dir", "backbone", "architecture", "image_size", "preprocessing", "pooling")

_log = logging.getLogger(__name__)


def training_arguments(settings: Mapping[str, Any]) -> Run:
    """Checks every key, and loads or makes the backbone."""
    planned = [field.name for field in dataclasses.fields(Plan)]
    for key in settings:
        check_choice("config key", key, [*planned, *_OTHERS, *OBJECTIVES, *trainable_architectures(), *METHODS])
    fields = convert_section(Plan(), "", {key: settings[key] for key in planned})
    for key in ("datasets", "validation_datasets"):
        fields[key] = tuple(resolve(settings, "data_dir", location) for location in fields[key])
    plan = Plan(**fields)
    if settings["pooling"] is not None:
        check_choice("pooling", settings["pooling"], POOLINGS)
    objective = _objective(settings)
    if plan.has_features:
        _check_for_features(objective, plan, settings)
        return Run(objective, None, plan, is_random=False)
    backbone = _backbone(settings, plan.seed)
    check_trainable(backbone)
    return Run(objective, backbone, plan, is_random=not settings["backbone"], pooling=settings["pooling"])


def _check_for_features(objective: Objective, plan: Plan, settings: Mapping[str, Any]) -> None:
    if not isinstance(objective, Meta) or objective.train_backbone:
        raise InputError("Files of features cannot train a backbone; use --config=meta_features, or give the images.")
    if not all(is_feature_file(locate(location)) for location in plan.validation_datasets):
        raise InputError("The validation datasets must be files of features too; `ifr embed` their images.")
    for key in ("backbone", "image_size", "preprocessing", "pooling"):
        if settings[key] and settings[key] != DEFAULT_BACKBONE:
            raise InputError(f"The datasets hold features, so {key} cannot apply; leave it out, or give the images.")


def warn_of_unused(flags: Sequence[str], runs: Collection[Mapping[str, Any]]) -> None:
    """Warns of flags for an objective or an architecture that no run has."""
    used = {run["objective"] for run in runs} | {run["architecture"] for run in runs if not run["backbone"]}
    for name in (*OBJECTIVES, *trainable_architectures()):
        if name not in used and any(flag.startswith(f"--config.{name}.") for flag in flags):
            _log.warning("The keys under %s have no effect with this objective and backbone.", name)


def _objective(settings: Mapping[str, Any]) -> Objective:
    check_choice("objective", settings["objective"], OBJECTIVES)
    methods = {name: with_fields(cls(), name, settings.get(name, {})) for name, cls in METHODS.items()}
    sections = {name: dict(convert(dict, name, settings.get(name, {}))) for name in OBJECTIVES}
    if is_folder_name(method := sections["meta"].pop("method", "ncc")):
        methods[method] = load(method)
    check_choice("method", method, methods)
    fields = {name: convert_section(cls(), name, sections[name]) for name, cls in OBJECTIVES.items()}
    fields["meta"]["method"] = methods[method]
    own = fields[settings["objective"]]
    if "teachers" in own:
        own["teachers"] = tuple(resolve(settings, "weights_dir", teacher) for teacher in own["teachers"])
    for name, value in own.items():
        items = value if isinstance(value, tuple) else [value]
        if not all(0 <= item < math.inf for item in items if isinstance(item, int | float)):
            raise InputError(f"{settings['objective']}.{name} must be finite and at least 0, not {value}.")
    return OBJECTIVES[settings["objective"]](**own)


def _backbone(settings: Mapping[str, Any], seed: int) -> Backbone:
    fields = convert_section(Preprocessing(), "preprocessing", settings["preprocessing"])
    if settings["image_size"] is not None:
        fields["image_size"] = convert(int, "image_size", settings["image_size"])
    if settings["backbone"]:
        return load_backbone(resolve_backbone(settings), preprocessing=fields)

    architectures, name = trainable_architectures(), settings["architecture"]
    check_choice("architecture", name, architectures)
    usual = architectures[name]
    architecture = dataclasses.replace(usual, **convert_section(usual, name, settings.get(name, {})))
    preprocessing = dataclasses.replace(architecture.default_preprocessing(), **fields)
    sizes = f"the sizes under {name}"
    with if_exhausted_lower(sizes, sizes):
        return draw_weights(lambda: create(architecture, preprocessing, seed))


def train(arguments: Namespace) -> None:
    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            cache_programs()
            config = load_config(arguments.config, arguments.flags, default="train")
            folders = {name: local_path(arguments.workdir) / name for name in config}
            for folder in folders.values():
                stack.enter_context(hold_workdir(folder))
                claim_evaluation_config(folder, arguments.overwrite)
            runs = {name: training_arguments(settings) for name, settings in config.items()}
            warn_of_unused(arguments.flags, config.values())
            for name in list(runs)[1:]:  # So that the last run's data is not found missing days from now.
                with naming_run(name):
                    _check_ahead(runs[name].plan, folders[name])

        for name, folder in folders.items():
            _, step, accuracy = loop.train(runs[name], folder)
            if jax.process_index() == 0:
                best = "" if accuracy is None else f", whose validation accuracy of {accuracy:.2%} was the best"
                kept = "backbone" if getattr(runs[name].objective, "train_backbone", True) else "method"
                print(f"{folder} loads as the {kept} of step {step:,}{best}.", flush=True)


def _check_ahead(plan: Plan, folder: Path) -> None:
    """Refuses a folder of something else, data that cannot be read, and validation episodes that cannot be drawn."""
    read_snapshot(folder)
    training, validation = plan.open_training(), plan.open_validation()
    for dataset in (*training.values(), *validation.values()):
        fingerprint(dataset)
    for name, dataset in validation.items():
        open_sampler(name, dataset, plan.validation_protocol, BALANCED, plan.seed)
