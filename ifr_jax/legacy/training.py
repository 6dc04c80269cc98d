"""The earlier versions of what a training run stores: its checkpoint, its best backbone and its `evaluate.json`."""

from typing import Any

from ifr_jax.legacy.results import with_attention

_TELLING_FIELDS = {
    "temperature": "fewture",
    "adapter_learning_rate": "tsa",
    "ridge": "pyramid",
    "fusion": "ifr",
    "alpha": "ifr_release",
    "weight_decay": "copa",
    "learning_rate": "url",
}
"""The first of these fields that a method of version 1 has tells its kind. NCC has none."""


def trained_backbone(description: dict[str, Any]) -> dict[str, Any]:
    """A run's backbone that records no pooling was trained on the mean."""
    return {"pooling": "mean"} | description


def stored_backbone(description: dict[str, Any]) -> dict[str, Any]:
    """CLIP, which has a first norm, and SigLIP, which has no class token, were said to have seen ImageNet."""
    members = description["architecture"].get("members", [description])
    is_doubtful = any(
        m["architecture"].get("pre_norm") or not m["architecture"].get("class_token", True) for m in members
    )
    return description | {"saw_imagenet": None} if is_doubtful and description.get("saw_imagenet") else description


def _record_pooling(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean. It gave no method's kind, and listed its empty field for weights."""
    experiment = metadata["experiment"] | {"pooling": "mean"}
    if "method" in experiment:
        fields = {name: value for name, value in experiment["method"].items() if name != "backbone"}
        kinds = (kind for field, kind in _TELLING_FIELDS.items() if field in fields)
        experiment["method"] = {"method": next(kinds, "ncc"), **fields}
    return metadata | {"experiment": experiment}


def _record_revision(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 2 did not record the method's revision, and at first read 16 bits over their whole range."""
    whole_range = {"levels": [{"kind": "integer", "black": 0, "white": 65535}], "min_side": None}
    experiment = {"decodings": [whole_range] * len(metadata["experiment"]["datasets"])} | metadata["experiment"]
    if "method" in experiment:
        experiment["method"] = method = with_attention(experiment["method"])
        if "default_temperature" in method and "temperature" in experiment["learn"]:
            # It no longer matters where a learned one started, so it is what the same command now gives.
            is_papers = method.get("constant_weights") and method["mask_across_images"]
            method["default_temperature"] = 384**-0.5 if is_papers else 0.14
    return metadata | {"experiment": experiment}


def _record_config_pooling(config: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean."""
    return {"pooling": "mean"} | config


def _drop_config_recipe(config: dict[str, Any]) -> dict[str, Any]:
    """Version 2 gave Pyramid the settings of its first recipe. A config begins new work, so it holds no revision."""

    def section(kind: str) -> dict[str, Any]:
        method = with_attention({"method": kind, **config[kind]})
        return {name: value for name, value in method.items() if name not in ("method", "revision")}

    return config | {kind: section(kind) for kind, value in config.items() if isinstance(value, dict)}


CHECKPOINT_STEPS = (_record_pooling, _record_revision)
CONFIG_STEPS = (_record_config_pooling, _drop_config_recipe)
