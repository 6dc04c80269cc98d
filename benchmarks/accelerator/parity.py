"""How far our outputs at each precision are from PyTorch's in full float32."""

from collections.abc import Iterator

import jax
import numpy as np
import torch

from benchmarks.accelerator import pytorch
from benchmarks.accelerator.cases import BACKBONES, WITH_RIVAL, Case, Figures
from benchmarks.accelerator.sizes import EpisodeShape
from benchmarks.accelerator.workload import HEAD_BACKBONE, Workload, backbone_for, method_for, once, registered_name
from benchmarks.rivals import torch_episode
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import MAPS, Features
from ifr_jax.core.support import Queries, Support
from ifr_jax.runtime.precision import PRECISION, products_in

BACKBONE_TOLERANCES = {"highest": 1e-4, "tf32": 1e-2, "mixed": 6e-2, "bfloat16": 8e-2}
METHOD_TOLERANCES = {"highest": 1e-2, "tf32": 1e-1, "mixed": 3e-1}

MAX_STEPS = {"ifr_release": 5, "fewture": 3, "tsa": 2, "copa_tsa": 2, "dipa": 2, "finetune": 1}
"""On synthetic features, all steps of the first two can amplify rounding beyond any tolerance. Others are slow."""

_NUM_IMAGES = 4
_EPISODE = EpisodeShape(ways=3, shots=2, queries=3)


def measure(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields the error, its tolerance, and the seconds of compilation. Several threads may call this at once."""
    check = _check_backbone if case.subject in BACKBONES else _check_method
    yield check(case.subject, case.precision, workload)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the norm of the difference, as a share of the expected norm."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _check_backbone(name: str, precision: str, workload: Workload) -> Figures:
    pixels = workload.pixels(name)[:_NUM_IMAGES]
    (maps,) = workload.embedder(name, precision)(list(pixels), (MAPS,))
    return {
        "error": relative_error(maps, _expected_maps(name, workload)),
        "tolerance": BACKBONE_TOLERANCES[precision],
        "compile_seconds": workload.compile_seconds[name, precision],
    }


def _check_method(subject: str, precision: str, workload: Workload) -> Figures:
    method = method_for(subject, MAX_STEPS.get(subject)).for_backbone(workload.backbone(backbone_for(subject)))
    support, query = workload.episode(method, _EPISODE)
    method = method.specialize(support)
    expected = _expected_logits(subject, workload) if subject in WITH_RIVAL else _on_host(method, support, query)
    with workload.compilations.during(on_any_thread=False) as durations, products_in(precision):
        logits = np.asarray(_logits(method, support, query))
    return {
        "error": relative_error(_centred(logits), _centred(expected)),
        "tolerance": METHOD_TOLERANCES[precision],
        "compile_seconds": sum(durations),
        "steps": getattr(method, "num_steps", None),
    }


@jax.jit
def _logits(method: Method, support: Support, query: Features) -> jax.Array:
    return method.predict(method.fit(support, jax.random.key(0), unlabelled=Queries(query)), query)


def _on_host(method: Method, support: Support, query: Features) -> np.ndarray:
    with products_in(PRECISION):
        return np.asarray(_logits(*jax.device_put((method, support, query), jax.devices("cpu")[0])))


def _centred(logits: np.ndarray) -> np.ndarray:
    """Removes what a query's logits share, which decides nothing and would make any error look small."""
    return logits - logits.mean(axis=1, keepdims=True)


@once
def _expected_maps(name: str, workload: Workload) -> np.ndarray:
    device = pytorch.placement().device
    embed = pytorch.network_from_bytes(workload.backbone(name), device)
    with pytorch.set_precision(PRECISION, device):
        maps = embed(torch.tensor(workload.pixels(name)[:_NUM_IMAGES]))
    return maps.permute(0, 2, 3, 1).cpu().numpy()


@once
def _expected_logits(subject: str, workload: Workload) -> np.ndarray:
    device, backbone = pytorch.placement().device, workload.backbone(HEAD_BACKBONE)
    support, query = workload.episode(method_for(subject, None), _EPISODE)
    run = torch_episode(registered_name(subject), backbone, support, query, device, num_steps=MAX_STEPS.get(subject))
    with pytorch.set_precision(PRECISION, device):
        return run().detach().cpu().numpy()
