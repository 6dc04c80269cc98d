"""The resolved settings of a section, as names and values."""

import collections
from collections.abc import Mapping
from typing import Any

from ifr_jax.evaluation.depth import LEVELS
from ifr_jax.evaluation.experiment import FEATURES_HASH, given_hashes
from ifr_jax.evaluation.text_tables import format_values
from ifr_jax.reporting.sections import Section


def list_settings(section: Section) -> list[tuple[str, str]]:
    """Returns all that decided the section's figures, with every hyperparameter."""
    config, experiment = section.config, section.experiment
    listed = [
        *((key, str(config[key])) for key in ("protocol", "queries", "names", "split", "seed", "backbone")),
        *_of_features(experiment),
        ("head precision", config["head_precision"]),
        ("trained_on", ", ".join(sorted(section.trained_on)) or "unknown"),
    ]
    for run in section.runs:
        sizes = {key: run.experiment["config"][key] for key in ("num_episodes", "num_seeds", "steps")}
        listed.append((f"run {run.name}", f"{run.folder}: {format_values(sizes)}"))
    for dataset in section.datasets:
        listed.append((f"dataset {dataset.name}", dataset.record["description"]))
        listed += [(f"levels of {dataset.name}", format_values(levels)) for levels in dataset.record.get(LEVELS) or ()]

    for method, general in section.methods.items():
        listed.append((f"method {method}", format_values(general)))
        exceptions = collections.defaultdict(list)
        for dataset in section.datasets:
            own = dataset.settings.get(method, general)
            if changed := {key: value for key, value in own.items() if general.get(key) != value}:
                exceptions[format_values(changed)].append(dataset.name)
        listed += [(f"method {method}", f"on {', '.join(names)}: {fields}") for fields, names in exceptions.items()]
    return listed


def _of_features(experiment: Mapping[str, Any]) -> list[tuple[str, str]]:
    if hashes := given_hashes(experiment):
        return [(f"{FEATURES_HASH} of {name}", value) for name, value in hashes.items()]
    preprocessings = experiment["preprocessing"].get("members", [experiment["preprocessing"]])
    return [
        ("weights_sha256", experiment["weights_sha256"]),
        ("pooling", experiment["pooled"]),
        *(("preprocessing", format_values(own)) for own in preprocessings),
        ("precision", experiment["config"]["precision"]),
    ]
