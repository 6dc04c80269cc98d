"""`ifr train`: from a config to an objective, a backbone and a plan."""

import dataclasses
import logging
import math
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from ifr_jax.backbones.architectures import MODULES, Architecture, Pretrained, check_image_size
from ifr_jax.backbones.loading import load_backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.resnet import STEMS, ResNetArchitecture
from ifr_jax.backbones.swin import SwinArchitecture
from ifr_jax.backbones.vit import ViTArchitecture
from ifr_jax.cli.arguments import changes, under, with_fields
from ifr_jax.cli.compilation import cache_programs
from ifr_jax.cli.config import load_config
from ifr_jax.cli.values import typed
from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.evaluation import hosts
from ifr_jax.methods.registry import METHODS
from ifr_jax.storage.paths import local_path
from ifr_jax.training import loop
from ifr_jax.training.distillation import Distillation
from ifr_jax.training.meta import Meta
from ifr_jax.training.objective import Objective
from ifr_jax.training.self_supervised import SelfSupervised
from ifr_jax.training.supervised import Supervised

OBJECTIVES: dict[str, Any] = {
    "supervised": Supervised,
    "distillation": Distillation,
    "self_supervised": SelfSupervised,
    "meta": Meta,
}
ARCHITECTURES: dict[str, Architecture] = {
    "resnet": ResNetArchitecture("url"),
    "vit": ViTArchitecture(384, 12, 6, 1536, 16, 14, layer_scale=False, eps=1e-6, grid_offset=0.1),
    "swin": SwinArchitecture(),
}
_OTHERS = ("objective", "data_dir", "weights_dir", "backbone", "architecture", "image_size", "preprocessing")

_log = logging.getLogger(__name__)


def train(arguments: Namespace) -> None:
    hosts.connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with hosts.together():
        cache_programs()
        config = load_config(arguments.config, arguments.flags, default="train")
        runs = {local_path(arguments.workdir) / run: training_arguments(settings) for run, settings in config.items()}
        _warn_of_unused(arguments.flags, config.values())
        for run in list(runs.values())[1:]:  # So that the last run's data is not found missing days from now.
            loop.opened(run.plan.datasets, "train")
            loop.opened(run.plan.validation_datasets, "valid")
    for folder, run in runs.items():
        _, step, accuracy = loop.train(run, folder)
        if jax.process_index() == 0:
            best = "" if accuracy is None else f", whose validation accuracy of {accuracy:.2%} was the best"
            print(f"{folder} loads as the backbone of step {step:,}{best}.", flush=True)


def training_arguments(settings: Mapping[str, Any]) -> loop.Run:
    """Checks every key, and loads or makes the backbone."""
    planned = [field.name for field in dataclasses.fields(loop.Plan)]
    for key in settings:
        check_choice("config key", key, [*planned, *_OTHERS, *OBJECTIVES, *ARCHITECTURES, *METHODS])
    fields = changes(loop.Plan(), "", {key: settings[key] for key in planned})
    for key in ("datasets", "validation_datasets"):
        fields[key] = tuple(under(settings, "data_dir", location) for location in fields[key])
    plan = loop.Plan(**fields)
    return loop.Run(_objective(settings), _backbone(settings, plan.seed), plan, is_random=not settings["backbone"])


def _warn_of_unused(flags: Sequence[str], runs: Collection[Mapping[str, Any]]) -> None:
    used = {run["objective"] for run in runs} | {run["architecture"] for run in runs if not run["backbone"]}
    for name in (*OBJECTIVES, *ARCHITECTURES):
        if name not in used and any(flag.startswith(f"--config.{name}.") for flag in flags):
            _log.warning("The keys under %s have no effect with this objective and backbone.", name)


def _objective(settings: Mapping[str, Any]) -> Objective:
    check_choice("objective", settings["objective"], OBJECTIVES)
    methods = {name: with_fields(cls(), name, settings.get(name, {})) for name, cls in METHODS.items()}
    sections = {name: dict(typed(dict, name, settings.get(name, {}))) for name in OBJECTIVES}
    check_choice("method", method := sections["meta"].pop("method", "ncc"), METHODS)
    fields = {name: changes(cls(), name, sections[name]) for name, cls in OBJECTIVES.items()}
    fields["meta"]["method"] = methods[method]
    own = fields[settings["objective"]]
    if "teachers" in own:
        own["teachers"] = tuple(under(settings, "weights_dir", teacher) for teacher in own["teachers"])
    for name, value in own.items():
        if not all(
            0 <= x < math.inf for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, int | float)
        ):
            raise InputError(f"{settings['objective']}.{name} must be finite and at least 0, not {value}.")
    return OBJECTIVES[settings["objective"]](**own)


def _backbone(settings: Mapping[str, Any], seed: int) -> Pretrained:
    fields = changes(Preprocessing(), "preprocessing", settings["preprocessing"])
    if settings["image_size"] is not None:
        fields["image_size"] = typed(int, "image_size", settings["image_size"])
    if settings["backbone"]:
        return load_backbone(under(settings, "weights_dir", settings["backbone"]), preprocessing=fields)

    check_choice("architecture", name := settings["architecture"], ARCHITECTURES)
    architecture = dataclasses.replace(
        ARCHITECTURES[name], **changes(ARCHITECTURES[name], name, settings.get(name, {}))
    )
    usual = STEMS[architecture.stem].preprocessing if isinstance(architecture, ResNetArchitecture) else Preprocessing()
    preprocessing = dataclasses.replace(usual, **fields)
    check_image_size(architecture, preprocessing.image_size)
    return nnx.jit(lambda: MODULES[type(architecture)](architecture, preprocessing, rngs=nnx.Rngs(seed)))()
