"""The earlier versions of what a training run stores."""

from typing import Any


def _record_pooling(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean, and listed a method's empty field for weights among its settings."""
    experiment = metadata["experiment"] | {"pooling": "mean"}
    if "method" in experiment:
        experiment["method"] = {name: value for name, value in experiment["method"].items() if name != "backbone"}
    return metadata | {"experiment": experiment}


def _record_config_pooling(config: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean."""
    return {"pooling": "mean"} | config


CHECKPOINT_STEPS = (_record_pooling,)
CONFIG_STEPS = (_record_config_pooling,)
