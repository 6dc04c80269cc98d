"""What decides a training run's weights, as its checkpoints record it. Where the files lie is not among it."""

from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.contract import pooling_to_resume
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.saved_form import weights_hash
from ifr_jax.storage.descriptions import complete, describe, differences, keep_former_defaults
from ifr_jax.training.corpus import Corpus, fingerprint
from ifr_jax.training.plan import Plan, Run

_FREE_TO_CHANGE = ("precision", "device_memory_gb", "host_memory_gb")
"""Fields of the plan that suit a run to its hardware. Like the hardware, they change the weights only by rounding."""


def describe_run(run: Run, corpus: Corpus) -> dict[str, Any]:
    """Returns the fields of the plan and of the objective, with what identifies the backbone and the data."""
    backbone = run.backbone
    identity = {
        "objective": type(run.objective).__name__,
        "backbone": None if run.is_random else weights_hash(backbone),
        "datasets": list(map(fingerprint, corpus.datasets.values())),
        "validation_datasets": list(map(fingerprint, run.plan.open_validation().values())),
        "architecture": backbone.architecture,
        "preprocessing": backbone.preprocessing,
        "pooling": backbone.facts.pooling,
    }
    planned = {name: value for name, value in describe(run.plan).items() if name not in _FREE_TO_CHANGE}
    return planned | run.objective.identity() | describe(identity)


def resume_run(run: Run, stored: Mapping[str, Any]) -> Run:
    """Returns the run with the defaults that the stored one began with, where the user chose nothing else."""
    return run._replace(
        objective=run.objective.resume(stored),
        plan=keep_former_defaults(run.plan, stored),
        pooling=pooling_to_resume(run.pooling, stored["pooling"]),
    )


def changes_since(stored: Mapping[str, Any], run: Run, description: Mapping[str, Any]) -> list[str]:
    """Names what keeps a run, with this description, from being the stored one."""
    completed = run.objective.complete_identity(complete(Plan, stored))
    completed["architecture"] = complete(type(run.backbone.architecture), stored["architecture"])
    completed["preprocessing"] = complete(Preprocessing, stored["preprocessing"])
    return differences(description, completed)
