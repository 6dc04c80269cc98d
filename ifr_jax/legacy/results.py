"""The earlier versions of the experiment that a work folder records."""

from typing import Any


def _record_pooling(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean, recorded no network, and at first had no choice of precision."""
    config = {"precision": "highest", "head_precision": "highest", "pooling": "mean", **experiment["config"]}
    return experiment | {"config": config, "pooled": "mean", "network": None}


def _record_queries(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had only balanced queries and no grids, and did not record which methods read them."""
    return experiment | {"config": {"queries": "balanced", "transductive": [], "searches": {}, **experiment["config"]}}


def _record_names(experiment: dict[str, Any]) -> dict[str, Any]:
    """Version 3 did not read the classes' names."""
    return experiment | {"config": {"names": False, **experiment["config"]}}


STEPS = (_record_pooling, _record_queries, _record_names)
