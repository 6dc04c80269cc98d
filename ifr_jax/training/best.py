"""Measures a run's backbone on validation episodes, and keeps the best."""

import contextlib
import dataclasses
import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from ifr_jax.backbones.converted import write_trained
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.evaluation.evaluator import evaluate
from ifr_jax.features.probing import decoding_for
from ifr_jax.methods.registry import kind_of
from ifr_jax.runtime import hosts
from ifr_jax.training.evaluation_config import write_evaluation_config
from ifr_jax.training.objective import Outcome
from ifr_jax.training.plan import Plan


def freeze(outcome: Outcome) -> Outcome:
    """Puts the backbone in evaluation mode, and gives it what the method learned with it in place of any earlier."""
    backbone, method = outcome.backbone, jax.tree.map(float, outcome.method)
    backbone.eval()
    learned = {"temperature": None} | method.for_backbone(backbone).backbone_facts()
    backbone.facts = dataclasses.replace(backbone.facts, **learned)
    return outcome._replace(method=method)


def keep_best(folder: Path, outcome: Outcome) -> None:
    """Replaces the backbone that the folder loads as, and the config that evaluates it."""
    backbone, method, head = outcome
    write_trained(folder, backbone, {} if head is None else to_tensors(head))
    write_evaluation_config(folder, method, backbone.facts.pooling)


def validation_accuracy(outcome: Outcome, plan: Plan, shared: Path) -> float:
    """Returns the mean few-shot accuracy, quietly, and leaves no features behind."""
    with hosts.together():
        if jax.process_index() == 0:
            shutil.rmtree(shared, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache, _quietly():
        summary = evaluate(
            plan.validation_datasets,
            {kind_of(outcome.method): outcome.method},
            backbone=outcome.backbone,
            protocol=plan.validation_protocol,
            split="valid",
            num_episodes=plan.validation_episodes,
            device_memory_gb=plan.device_memory_gb,
            host_memory_gb=plan.host_memory_gb,
            cache_dir=cache,
            workdir=shared if jax.process_count() > 1 else None,
        ).summary
    return summary["average"]["accuracy"][kind_of(outcome.method)]["mean"]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides an evaluation's progress, and what it says of its datasets, which would come again at every checkpoint."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for function in (evaluate, decoding_for):
            log = logging.getLogger(function.__module__)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.WARNING)
        yield
