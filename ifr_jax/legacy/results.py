"""The earlier versions of the experiment that a work folder records, and of a method's description."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

_IMMOVABLE = 1e30  # A `prior_strength` that keeps Pyramid's guess, as no steps did.
_AS_FIRST_REVISION: tuple[tuple[set[str], dict[str, Any]], ...] = (
    ({"mask_window", "mask_across_images"}, {"default_temperature": 0.0}),
    ({"sharpness", "power", "num_steps"}, {"preprocessing": "easyfsl"}),
    ({"prior_weight", "num_steps"}, {}),
)
_OF_IMAGENET = re.compile(r"(^|\+)(fast|timm/[^+]*_in(1|21|22)k[^+]*)($|\+)")


def with_revision(method: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a method's description from before revisions. Pyramid's subclasses are known by their fields."""
    if {"ridge", "prior_strength", "num_steps"} <= method.keys():
        kept = {name: value for name, value in method.items() if name not in ("recipe", "learning_rate", "num_steps")}
        guess = {} if method["num_steps"] else {"prior_strength": _IMMOVABLE}
        return kept | guess | {"revision": method.get("recipe", 1)}
    is_always_dense = method["method"] == "ifr_release" and "attention" not in method
    return {"revision": 0 if is_always_dense else 1, **method}


def with_attention(method: Mapping[str, Any]) -> dict[str, Any]:
    """Like `with_revision`, for a method that will run again: it gets the settings that now give what it gave.

    The first `ifr_release` is today's dense one. FewTURE, PT-MAP, PADDLE and their subclasses are told by their fields.
    """
    for fields, settings in _AS_FIRST_REVISION:
        if fields <= method.keys():
            return {**settings, **method, "revision": 2}
    return with_revision({"attention": "dense", **method} if method["method"] == "ifr_release" else method)


def embedded_features(notes: dict[str, Any]) -> dict[str, Any]:
    """A file of `ifr embed` with no hash of the weights took any backbone to have seen ImageNet."""
    settings = notes.get("settings", {})
    if "weights_sha256" in settings or "backbone" not in settings:
        return notes
    is_doubtful = notes.get("saw_imagenet") and not _OF_IMAGENET.search(settings["backbone"])
    return notes | {"saw_imagenet": None} if is_doubtful else notes


def _record_pooling(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean, recorded no network, and at first had no choice of precision."""
    config = {"precision": "highest", "head_precision": "highest", "pooling": "mean", **experiment["config"]}
    return experiment | {"config": config, "pooled": "mean", "network": None}


def _record_queries(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had only balanced queries, no grids and no list of transductive methods, and at first no levels."""
    config = {"queries": "balanced", "transductive": [], "searches": {}, **experiment["config"]}
    datasets = {name: {"levels": None, **dataset} for name, dataset in experiment["datasets"].items()}
    return experiment | {"config": config, "datasets": datasets}


def _record_names(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 3 did not read the classes' names."""
    return experiment | {"config": {"names": False, **experiment["config"]}}


def _record_revisions(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 4 did not record the methods' revisions."""

    def revised(methods: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _as_reported(method) for name, method in methods.items()}

    config = experiment["config"]
    per_dataset = {dataset: revised(methods) for dataset, methods in config["per_dataset"].items()}
    return experiment | {"config": config | {"methods": revised(config["methods"]), "per_dataset": per_dataset}}


def _as_reported(method: Mapping[str, Any]) -> dict[str, Any]:
    """Like `with_revision`, but Pyramid's first recipe keeps its rate and its steps, which reports list and plot."""
    revised = with_revision(method)
    if revised["revision"] != 1:
        return revised
    return revised | {name: value for name, value in method.items() if name != "recipe"}


def _forget_paths(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 4 recorded absolute paths, and named a dataset such as ~/test after the user."""
    config, home = experiment["config"], Path.home()
    homely = {
        name: "~" + name.removeprefix(home.name)
        for name, location in zip(experiment["datasets"], config["datasets"], strict=True)
        if Path(location).is_relative_to(home.parent / name) and Path(name).parts[0] == home.name
    }

    def renamed(by_dataset: Mapping[str, Any]) -> dict[str, Any]:
        return {homely.get(name, name): value for name, value in by_dataset.items()}

    def last_part(location: str) -> str:
        path = PurePosixPath(location.replace("\\", "/"))
        is_private = re.match(r"[/~]|\w+:/", str(path)) or ".." in path.parts
        return "~" if Path(location) == home else path.name if is_private else location

    def searched(search: Mapping[str, Any]) -> dict[str, Any]:
        return {**search, "validation": [re.sub(f"^{re.escape(home.name)}/", "~/", n) for n in search["validation"]]}

    config = config | {
        "datasets": list(map(last_part, config["datasets"])),
        "backbone": "+".join(map(last_part, config["backbone"].split("+"))),
        "per_dataset": renamed(config["per_dataset"]),
        "searches": {method: searched(search) for method, search in config["searches"].items()},
    }
    return experiment | {"config": config, "datasets": renamed(experiment["datasets"])}


def _doubt_imagenet(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 4 took any backbone to have seen ImageNet."""
    if _OF_IMAGENET.search(experiment["config"]["backbone"]):
        return experiment
    warning = "The backbone's training data is unknown, so these classes may not be new to it."
    datasets = {name: own | {"warning": own["warning"] and warning} for name, own in experiment["datasets"].items()}
    return experiment | {"datasets": datasets}


def _from_fourth(experiment: dict[str, Any]) -> dict[str, Any]:
    return _forget_paths(_doubt_imagenet(_record_revisions(experiment)))


STEPS = (_record_pooling, _record_queries, _record_names, _from_fourth)
