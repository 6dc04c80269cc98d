"""Episodes a second for a method: through `evaluate` with warm caches, and one at a time in PyTorch."""

import contextlib
import io
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks.accelerator import pytorch
from benchmarks.accelerator.cases import SLOWEST, WITH_RIVAL, Case, Figures
from benchmarks.accelerator.workload import HEAD_BACKBONE, Workload, backbone_for, method_for, once, registered_name
from benchmarks.rivals import torch_episode
from benchmarks.timing import calls_a_second, timed
from benchmarks.watching import calls_in_flight, covered
from ifr_jax.core.method import Method
from ifr_jax.evaluation.evaluate import evaluate
from ifr_jax.runtime.devices import device_policy, num_threads
from ifr_jax.runtime.precision import MIXED

_WARMING_STEPS = 2

_WITHOUT_AUTOCAST = ("pyramid",)
"""PyTorch has no Cholesky factorisation in bfloat16, so these get TF32 in place of autocast."""


class _Run(NamedTuple):
    """One call of `evaluate`: its seconds, those with a program running, and the computations that it chose."""

    seconds: float
    busy_seconds: float
    paths: list[str]


def measure(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields our figures, and then PyTorch's."""
    num_steps = workload.size.max_steps.get(case.subject)
    method = method_for(case.subject, num_steps)
    with workload.compilations.during(on_any_thread=True) as durations:
        count = _warm_up(case, method, workload)
    run = _evaluate(case, method, count, workload)
    rate = count / run.seconds
    yield {
        "steps": getattr(method, "num_steps", None),
        "path": ", ".join(run.paths),
        "episodes": count,
        "ours": rate,
        "busy_share": run.busy_seconds / run.seconds,
        "while_busy": count / run.busy_seconds,
        "programs": len(durations),
        "compile_seconds": sum(durations),
    }

    if case.subject in WITH_RIVAL and pytorch.placement().is_comparable:
        name = registered_name(case.subject)
        precision = "tf32" if case.precision == MIXED and name in _WITHOUT_AUTOCAST else case.precision
        theirs = _in_pytorch(name, precision, num_steps, workload)
        yield {"pytorch": theirs, "ratio": rate / theirs, "pytorch_precision": precision}


def _warm_up(case: Case, method: Method, workload: Workload) -> int:
    """Chooses how many episodes to time, and leaves their features and programs in the caches."""
    size = workload.size
    per_device = 1 if case.subject in SLOWEST else device_policy().episodes_per_batch
    fewest = min(num_threads() * per_device * jax.local_device_count(), size.max_episodes)
    trial = _evaluate(case, method, fewest, workload)
    count = min(fewest * max(1, int(size.seconds / trial.busy_seconds)), size.max_episodes)
    if count > fewest:  # Further episodes may need further views, or another program.
        _evaluate(case, method, count, workload)
    return count


def _evaluate(case: Case, method: Method, count: int, workload: Workload) -> _Run:
    folder, backbone = workload.photographs(), workload.backbone(backbone_for(case.subject))
    ways, shots, _ = workload.size.episode
    with calls_in_flight() as spans, contextlib.redirect_stderr(io.StringIO()):  # Progress bars would split the table.
        evaluation, seconds = timed(
            lambda: evaluate(
                folder,
                {case.subject: method},
                backbone=backbone,
                protocol=f"{ways}way{shots}shot",
                num_episodes=count,
                head_precision=case.precision,
                cache_dir=workload.scratch / "features",
            )
        )
    paths = {episode.path for episode in evaluation.episodes if episode.path}
    return _Run(seconds, covered(spans), sorted(paths))


@once
def _in_pytorch(name: str, precision: str, num_steps: int | None, workload: Workload) -> float:
    device, backbone = pytorch.placement().device, workload.backbone(HEAD_BACKBONE)
    support, query = workload.episode(method_for(name, None), workload.size.episode)
    warm = torch_episode(name, backbone, support, query, device, num_steps=_WARMING_STEPS)
    run = torch_episode(name, backbone, support, query, device, num_steps=num_steps)
    with pytorch.set_precision(precision, device):
        warm().cpu()  # Fetching the logits waits for the device.
        return calls_a_second(lambda: run().cpu(), workload.size.seconds)
