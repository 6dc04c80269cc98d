"""An experiment: all that decides a run's results, as a work folder records it, and when two are the same."""

from collections.abc import Iterable, Mapping
from typing import Any

from ifr_jax.backbones.joint_preprocessing import complete_preprocessing
from ifr_jax.backbones.saved_form import complete_network
from ifr_jax.core.method import Method
from ifr_jax.data.query_mix import BALANCED
from ifr_jax.evaluation.depth import LEVELS
from ifr_jax.methods.stored import complete_method
from ifr_jax.runtime.precision import PRECISION
from ifr_jax.storage import descriptions
from ifr_jax.storage.formats import Format

Experiment = dict[str, Any]

KEYS = ("config", "weights_sha256", "network", "preprocessing", "pooled", "datasets")

FEATURES_HASH = "features_sha256"
"""A key of a dataset's entry, if its features were given. All that describes a backbone is then None."""


def _record_pooling(experiment: Experiment) -> Experiment:
    """Version 1 always pooled by the mean, recorded no network, and at first had no choice of precision."""
    config = {"precision": PRECISION, "head_precision": PRECISION, "pooling": "mean", **experiment["config"]}
    return experiment | {"config": config, "pooled": "mean", "network": None}


def _record_queries(experiment: Experiment) -> Experiment:
    """Version 2 had only balanced queries and no grids, and did not record which methods read them."""
    return experiment | {"config": {"queries": BALANCED, "transductive": [], "searches": {}, **experiment["config"]}}


def _record_names(experiment: Experiment) -> Experiment:
    """Version 3 did not read the classes' names."""
    return experiment | {"config": {"names": False, **experiment["config"]}}


FORMAT = Format(
    "results", "Give the --workdir of `ifr evaluate`.", upgrades=(_record_pooling, _record_queries, _record_names)
)
"""Of a whole work folder. Its upgrades take an experiment."""


def given_hashes(experiment: Mapping[str, Any]) -> dict[str, str]:
    """Returns what identifies any given features, by dataset."""
    return {name: own[FEATURES_HASH] for name, own in experiment["datasets"].items() if FEATURES_HASH in own}


def complete_experiment(stored: Experiment, in_use: Iterable[Method] = ()) -> Experiment:
    """Gives a stored experiment every field that has been added since, at the value that its absence meant."""
    in_use = list(in_use)

    def complete_methods(methods: Mapping[str, Any]) -> dict[str, Any]:
        return {name: complete_method(method, in_use) for name, method in methods.items()}

    config = stored["config"] | {
        "methods": complete_methods(stored["config"]["methods"]),
        "per_dataset": {name: complete_methods(own) for name, own in stored["config"]["per_dataset"].items()},
    }
    network = stored["network"] and complete_network(stored["network"])
    preprocessing = stored["preprocessing"] and complete_preprocessing(stored["preprocessing"])
    return stored | {"config": config, "network": network, "preprocessing": preprocessing}


def with_methods(experiment: Experiment, names: Iterable[str], *others: Experiment) -> Experiment:
    """Returns the experiment with these methods, each as the first of these experiments that has it describes it."""
    configs = [one["config"] for one in (experiment, *others)]
    owners = {name: next(config for config in configs if name in config["methods"]) for name in names}
    per_dataset = {
        dataset: own
        for dataset in experiment["datasets"]
        if (
            own := {
                n: c["per_dataset"][dataset][n] for n, c in owners.items() if n in c["per_dataset"].get(dataset, {})
            }
        )
    }
    methods = {name: config["methods"][name] for name, config in owners.items()}
    transductive = [name for name, config in owners.items() if name in config["transductive"]]
    searches = {name: config["searches"][name] for name, config in owners.items() if name in config["searches"]}
    changes = {"methods": methods, "per_dataset": per_dataset, "transductive": transductive, "searches": searches}
    return experiment | {"config": experiment["config"] | changes}


def differences(experiment: Experiment, other: Experiment) -> list[str]:
    """Names what keeps two completed experiments from being the same one.

    Where the files lie is not among it, nor is a method that only one of them has.
    """
    shared = experiment["config"]["methods"].keys() & other["config"]["methods"].keys()
    compares_networks = experiment["network"] is not None and other["network"] is not None

    def identity(entries: Experiment) -> dict[str, Any]:
        return {
            **with_methods(entries, shared)["config"],
            "transductive": None,  # It follows from the methods.
            "searches": None,  # What they chose is in the methods.
            "backbone": entries["weights_sha256"],
            "architecture": entries["network"] if compares_networks else None,
            "preprocessing": entries["preprocessing"],
            "pooling": entries["pooled"],
            "datasets": {name: dataset["classes_sha256"] for name, dataset in entries["datasets"].items()},
            "features": given_hashes(entries),
            LEVELS: {name: dataset[LEVELS] for name, dataset in entries["datasets"].items() if dataset.get(LEVELS)},
            "trained_on": None,  # It only sorts the results into seen and unseen.
        }

    return descriptions.differences(identity(experiment), identity(other))
