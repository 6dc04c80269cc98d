"""Turns cases into rows, inside the worker.

Parity is the distance from PyTorch's outputs in full float32. Images a second are from memory on both sides, and from
JPEG files through our input path. Episodes a second are through `evaluate`, and one at a time in PyTorch.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import torch

from benchmarks import pytorch
from benchmarks.accelerator.report import (
    BACKBONES,
    EPISODES,
    FAILED,
    IMAGES,
    MISMATCHED,
    PARITY,
    PASSED,
    SKIPPED,
    SLOWEST,
    TABLE_1,
    WITH_RIVAL,
    Case,
    Figures,
    Row,
)
from benchmarks.accelerator.workload import (
    HEAD_BACKBONE,
    RECORD_CLASSES,
    EpisodeShape,
    Workload,
    backbone_for,
    method_for,
    once,
    registered_name,
)
from benchmarks.pytorch import torch_episode
from benchmarks.timing import calls_a_second, calls_in_flight, covered, seconds, timed
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import MAPS, POOLED, Features
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.evaluation.evaluate import evaluate
from ifr_jax.evaluation.experiment import describe_environment
from ifr_jax.evaluation.runner import Runner
from ifr_jax.features.cache import FeatureCache, Request
from ifr_jax.features.decoding import DatasetSources
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.features.workers import num_workers
from ifr_jax.runtime.devices import CPU, GIGABYTE, Budget, device_policy, in_threads, num_cores, num_threads
from ifr_jax.runtime.precision import MIXED, PRECISION, products_in

BACKBONE_TOLERANCES = {"highest": 1e-4, "tf32": 1e-2, "mixed": 6e-2, "bfloat16": 8e-2}
METHOD_TOLERANCES = {"highest": 1e-2, "tf32": 1e-1, "mixed": 3e-1}

MAX_STEPS = {"ifr_release": 5, "fewture": 3, "tsa": 2, "copa_tsa": 2, "dipa": 2, "finetune": 1, "maml": 1}
"""On synthetic features, all steps of the first two can amplify rounding beyond any tolerance. Others are slow."""

_NUM_IMAGES = 4
_EPISODE = EpisodeShape(ways=3, shots=2, queries=3)


def measure_parity(case: Case, workload: Workload) -> Iterator[Figures]:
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
    backbone = workload.backbone(backbone_for(subject))
    method = method_for(subject, MAX_STEPS.get(subject), backbone).for_backbone(backbone)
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


_NUM_FOLDERS = 2  # The files are read as a dataset, which has classes.
_MIN_FILE_BATCHES = 3  # The first runs alone, and the others overlap.
_FILE_TURNS = 3  # Files get so many times the usual seconds, so that there are enough for the workers to be used.
_TORCH_BATCHES_QUEUED = 4  # On a GPU, between two waits for it.


def measure_images(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields our figures, and then PyTorch's."""
    embedder = workload.embedder(case.subject, case.precision)
    pixels = workload.pixels(case.subject)
    batch = pixels[np.arange(embedder.batch_size) % len(pixels)]
    rate = _from_memory(embedder, batch, workload.size.seconds)
    yield {"batch_size": len(batch), "ours": rate}

    num_batches = max(_MIN_FILE_BATCHES, round(rate * _FILE_TURNS * workload.size.seconds / len(batch)))
    num_files = min(num_batches * len(batch), workload.size.max_files)
    yield {"files": num_files, "from_files": _from_files(embedder, num_files, workload)}

    if pytorch.placement().is_comparable:
        theirs = _images_in_pytorch(embedder, batch, workload.size.seconds)
        yield {"pytorch": theirs, "ratio": rate / theirs}


def _from_memory(embedder: Embedder, batch: np.ndarray, duration: float) -> float:
    """Keeps as many batches in flight as the input path does."""
    images = list(batch)

    def embed(num_batches: int) -> None:
        list(in_threads(lambda _: embedder(images, (POOLED,)), range(num_batches), num_threads()))

    one_round = seconds(lambda: embed(num_threads()))
    num_rounds = round(duration / one_round)
    if num_rounds <= 1:  # The embedder has run before, so this round was warm too.
        return num_threads() * len(batch) / one_round
    num_batches = num_rounds * num_threads()
    return num_batches * len(batch) / seconds(lambda: embed(num_batches))


def _from_files(embedder: Embedder, num_files: int, workload: Workload) -> float:
    """Times reading, hashing, decoding, resizing and embedding, and writing to an empty cache."""
    with tempfile.TemporaryDirectory(dir=workload.scratch) as temporary:
        folder = Path(temporary)
        _write_copies(workload.files(), folder / "images", num_files)
        dataset = open_dataset(locate(folder / "images"))

        def embed(cache_name: str) -> None:
            with contextlib.closing(FeatureCache(folder / cache_name, embedder.fingerprint)) as cache:
                store = FeatureStore("files", DatasetSources(dataset), num_files, embedder, cache)
                store.embed([Request(POOLED, np.arange(num_files))])

        if num_workers(num_files, embedder.budget.host):
            embed("while the workers start")
        return num_files / seconds(lambda: embed("timed"))


def _write_copies(originals: list[Path], folder: Path, count: int) -> None:
    """Gives each copy its own bytes after the end of the image, so that the cache takes none for another."""
    contents = itertools.cycle(file.read_bytes() for file in originals)
    for number in range(count):
        path = folder / f"class_{number % _NUM_FOLDERS}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(next(contents) + str(number).encode())


def _images_in_pytorch(embedder: Embedder, batch: np.ndarray, duration: float) -> float:
    device = pytorch.placement().device
    embed = pytorch.network_from_bytes(embedder.backbone, device)
    pixels, num_queued = torch.from_numpy(batch), 1
    if device == "cuda":
        pixels, num_queued = pixels.pin_memory(), _TORCH_BATCHES_QUEUED

    def work() -> None:
        vectors = [embed(pixels).mean(dim=(2, 3)) for _ in range(num_queued)]
        torch.cat(vectors).float().cpu()  # This waits for the device.

    with pytorch.set_precision(embedder.precision, device):
        work()
        return num_queued * len(batch) * calls_a_second(work, duration)


def measure_table_1(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields the figures of a whole evaluation."""
    (num_datasets, per_class, num_episodes), embedding, embed = workload.size.records, [], Runner.embed
    num_images = RECORD_CLASSES * per_class

    def timed_embed(*arguments: Any) -> Any:
        groups, duration = timed(lambda: embed(*arguments))
        embedding.append(duration)
        return groups

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=workload.scratch)))
        datasets, backbone = workload.records(folder), workload.backbone("url")
        stack.enter_context(mock.patch.object(Runner, "embed", timed_embed))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        spans = stack.enter_context(calls_in_flight())
        durations = stack.enter_context(workload.compilations.during(on_any_thread=True))
        options: dict[str, Any] = {"backbone": backbone, "num_episodes": num_episodes, "cache_dir": folder / "cache"}
        evaluation, duration = timed(lambda: evaluate(datasets, ("url", "ifr"), **options))
    yield {
        "datasets": num_datasets,
        "images": num_datasets * num_images,
        "episodes": num_datasets * num_episodes,
        "workers": num_workers(num_images, Budget.of().host),
        "path": ", ".join(sorted({episode.path for episode in evaluation.episodes if episode.path})),
        "seconds": duration,
        "embedding_seconds": sum(embedding),
        "busy_share": covered(spans) / duration,
        "compile_seconds": sum(durations),
    }


_WARMING_STEPS = 2

_WITHOUT_AUTOCAST = ("pyramid",)
"""PyTorch has no Cholesky factorisation in bfloat16, so these get TF32 in place of autocast."""


class _Run(NamedTuple):
    """One call of `evaluate`: its seconds, those with a program running, and the computations that it chose."""

    seconds: float
    busy_seconds: float
    paths: list[str]


def measure_episodes(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields our figures, and then PyTorch's."""
    num_steps = workload.size.max_steps.get(case.subject)
    method = method_for(case.subject, num_steps, workload.backbone(backbone_for(case.subject)))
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
        theirs = _episodes_in_pytorch(name, precision, num_steps, workload)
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
def _episodes_in_pytorch(name: str, precision: str, num_steps: int | None, workload: Workload) -> float:
    device, backbone = pytorch.placement().device, workload.backbone(HEAD_BACKBONE)
    support, query = workload.episode(method_for(name, None), workload.size.episode)
    warm = torch_episode(name, backbone, support, query, device, num_steps=_WARMING_STEPS)
    run = torch_episode(name, backbone, support, query, device, num_steps=num_steps)
    with pytorch.set_precision(precision, device):
        warm().cpu()  # Fetching the logits waits for the device.
        return calls_a_second(lambda: run().cpu(), workload.size.seconds)


_MEASURES = {PARITY: measure_parity, IMAGES: measure_images, TABLE_1: measure_table_1, EPISODES: measure_episodes}

_MAX_CHECKS_AT_ONCE = 8
_BYTES_FOR_A_CHECK = 7 * GIGABYTE  # On an accelerator, where a backbone runs on a whole batch.

_CPU_NOTE = (
    "On a CPU, XLA does not round the inputs of matrix products. So `tf32`, and `mixed` for methods, are checked "
    "but not timed, and passing says little of their accuracy on a GPU."
)
_PROCESSORS = Path("/proc/cpuinfo")


class DeviceMeasurer:
    """Measures on the device that JAX finds."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def describe(self) -> dict[str, Any]:
        size, environment, placement = self._workload.size, describe_environment(), pytorch.placement()
        notes = [placement.note] if placement.note else []
        hardware = environment["hardware"]
        if hardware["platform"] == "cpu":
            hardware["device"] = _processor_name() or hardware["device"]
            notes.append(_CPU_NOTE)
        if "JAX_COMPILATION_CACHE_DIR" in os.environ:
            notes.append("JAX_COMPILATION_CACHE_DIR is set, so compilation may be only loading from that cache.")
        return {
            "hardware": hardware,
            "versions": environment["versions"] | {"torch": str(torch.__version__)},
            "size": size.name,
            "policy": "cpu" if device_policy() is CPU else "accelerator",
            "backbones": {name: f"{network} at {side} px" for name, (network, side) in size.networks.items()},
            "head_backbone": HEAD_BACKBONE,
            "photograph": size.photograph,
            "episode": size.episode._asdict(),
            "checks_at_once": _checks_at_once(),
            "notes": notes,
        }

    def rows(self, cases: Sequence[Case], last_start: float) -> Iterator[Row]:
        """Checks are mostly compilation, so they share the cores. What is timed runs alone."""
        measure = functools.partial(self._row, last_start=last_start)
        if all(case.table == PARITY for case in cases):
            return in_threads(measure, cases, _checks_at_once())
        return map(measure, cases)

    def _row(self, case: Case, last_start: float) -> Row:
        if time.time() > last_start:
            return Row(case, SKIPPED, {}, "not begun")
        figures: dict[str, Any] = {}
        try:
            for found in _MEASURES[case.table](case, self._workload):
                figures |= found
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).partition("\n")[0]
            return Row(case, FAILED, figures, f"{type(error).__name__}: {first_line}")
        if case.table != PARITY:
            torch.cuda.empty_cache()  # So that JAX can have the memory.
        elif not figures["error"] <= figures["tolerance"]:  # Nor is NaN within it.
            return Row(case, MISMATCHED, figures, "the error exceeds the tolerance")
        return Row(case, PASSED, figures)


def _processor_name() -> str | None:
    """JAX calls any processor "cpu"."""
    listing = _PROCESSORS.read_text() if _PROCESSORS.exists() else ""
    found = re.search(r"^model name\s*: (.+)", listing, re.MULTILINE)
    return found[1] if found else None


def _checks_at_once() -> int:
    most = min(num_cores(), _MAX_CHECKS_AT_ONCE)
    if jax.default_backend() == "cpu":
        return most
    return max(1, min(most, Budget.of().device // _BYTES_FOR_A_CHECK))
