"""Images a second through a backbone: from memory on both sides, and from JPEG files through our input path."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.accelerator import pytorch
from benchmarks.accelerator.cases import Case, Figures
from benchmarks.accelerator.workload import Workload
from benchmarks.timing import calls_a_second, seconds
from ifr_jax.core.outputs import POOLED
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.features.cache import FeatureCache, Request
from ifr_jax.features.decoding import source_in
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.devices import in_threads, num_threads

_NUM_FOLDERS = 2  # The files are read as a dataset, which has classes.
_MIN_FILE_BATCHES = 3  # The first runs alone, and the others overlap.
_TORCH_BATCHES_QUEUED = 4  # On a GPU, between two waits for it.


def measure(case: Case, workload: Workload) -> Iterator[Figures]:
    """Yields our figures, and then PyTorch's."""
    embedder = workload.embedder(case.subject, case.precision)
    pixels = workload.pixels(case.subject)
    batch = pixels[np.arange(embedder.batch_size) % len(pixels)]
    rate = _from_memory(embedder, batch, workload.size.seconds)
    yield {"batch_size": len(batch), "ours": rate}

    num_batches = max(_MIN_FILE_BATCHES, round(rate * workload.size.seconds / len(batch)))
    num_files = min(num_batches * len(batch), workload.size.max_files)
    yield {"files": num_files, "from_files": _from_files(embedder, num_files, workload)}

    if pytorch.placement().is_comparable:
        theirs = _in_pytorch(embedder, batch, workload.size.seconds)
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
        with contextlib.closing(FeatureCache(folder / "cache", embedder.fingerprint)) as cache:
            store = FeatureStore("files", functools.partial(source_in, dataset), num_files, embedder, cache)
            return num_files / seconds(lambda: store.embed([Request(POOLED, np.arange(num_files))]))


def _write_copies(originals: list[Path], folder: Path, count: int) -> None:
    """Gives each copy its own bytes after the end of the image, so that the cache takes none for another."""
    contents = itertools.cycle(file.read_bytes() for file in originals)
    for number in range(count):
        path = folder / f"class_{number % _NUM_FOLDERS}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(next(contents) + str(number).encode())


def _in_pytorch(embedder: Embedder, batch: np.ndarray, duration: float) -> float:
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
