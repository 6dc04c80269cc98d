"""The earlier versions of the experiment that a work folder records, and of a method's description."""

from collections.abc import Mapping
from typing import Any

_IMMOVABLE = 1e30  # A `prior_strength` that keeps Pyramid's guess, as no steps did.


def with_revision(method: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a method's description from before revisions. Pyramid's subclasses are known by their fields."""
    if {"ridge", "prior_strength", "num_steps"} <= method.keys():
        kept = {name: value for name, value in method.items() if name not in ("recipe", "learning_rate", "num_steps")}
        guess = {} if method["num_steps"] else {"prior_strength": _IMMOVABLE}
        return kept | guess | {"revision": method.get("recipe", 1)}
    is_always_dense = method["method"] == "ifr_release" and "attention" not in method
    return {"revision": 0 if is_always_dense else 1, **method}


def with_attention(method: Mapping[str, Any]) -> dict[str, Any]:
    """Like `with_revision`, for a method that will run again: the first `ifr_release` is today's dense one."""
    return with_revision({"attention": "dense", **method} if method["method"] == "ifr_release" else method)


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


STEPS = (_record_pooling, _record_queries, _record_names, _record_revisions)
