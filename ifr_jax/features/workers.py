"""Processes that read, hash and decode whole batches of images, to keep up with an accelerator.

Threads cannot, since that work holds Python's lock. A worker leaves a batch's pixels in a temporary file, which this
process maps into its memory and removes at once. So it neither copies them nor does anything for each image.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.backbones.preprocessing import AnyPreprocessing, Inputs, stack_inputs
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import DatasetSources, Original, Source, as_keys
from ifr_jax.runtime.devices import device_policy, num_readers
from ifr_jax.storage import files

_MIN_IMAGES = 4096  # Fewer do not repay their start.
_WORKER_BYTES = 2 * 10**8
_IDLE_SECONDS = 30  # They outlast one dataset, so that they start once for a run.
_LOCK, _CACHED_FUNCTION = type(threading.Lock()), type(functools.cache(len))

Decoder = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, Sequence[Inputs]]]
"""From images' numbers and a mask to the hashes of all [N, 16], and the resized pixels of those in the mask."""


def num_workers(num_images: int, host_bytes: int) -> int:
    """Returns how many to use for so many images, which is often none. A daemon process may start none."""
    count = min(num_readers(), host_bytes // _WORKER_BYTES)
    repays = device_policy().decodes_in_workers and num_images >= _MIN_IMAGES and count > 1
    return count if repays and not multiprocessing.current_process().daemon else 0


@contextlib.contextmanager
def decoder(count: int, source: Callable[[int], Source], preprocessing: AnyPreprocessing) -> Iterator[Decoder]:
    """Yields a function that threads may share. Workers read a dataset themselves, and are sent any other images."""
    import loky  # Unlike the standard library's pool, it does not run the user's script again in each worker.

    def decode(images: np.ndarray, is_wanted: np.ndarray) -> tuple[np.ndarray, Sequence[Inputs]]:
        if isinstance(source, DatasetSources):
            originals: list[Original] | _OfDataset = _OfDataset(folder / "dataset", os.getcwd(), images)
        else:
            originals = [source(image).original() for image in images.tolist()]
        hashes, paths = pool.submit(_decode, originals, is_wanted, preprocessing, folder).result()
        pixels = jax.tree.map(_take_over, paths)
        return hashes, list(zip(*pixels, strict=True)) if isinstance(pixels, tuple) else pixels

    pool = loky.get_reusable_executor(count, timeout=_IDLE_SECONDS, env={"JAX_PLATFORMS": "cpu"})
    folder = Path(tempfile.mkdtemp(prefix="ifr_jax-"))
    try:
        if isinstance(source, DatasetSources):
            _send(source, folder / "dataset")
        yield decode
    except BrokenExecutor as error:
        raise InputError("A process that decodes images died, perhaps out of memory; lower host_memory_gb.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _send(sources: DatasetSources, path: Path) -> None:
    """Writes a dataset's functions, and all that they refer to. A worker gets locks and caches of its own."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, held: Any) -> Any:
            if isinstance(held, _LOCK):
                return threading.Lock, ()
            if isinstance(held, _CACHED_FUNCTION):
                return functools.cache, (held.__wrapped__,)
            return super().reducer_override(held)

    with _using_space(path), path.open("wb") as file:
        Pickler(file).dump(sources)


@functools.lru_cache(1)
def _received(path: Path) -> DatasetSources:
    return pickle.loads(path.read_bytes())


class _OfDataset(NamedTuple):
    """Some images of a dataset that was sent. Its paths may be relative to the sender's working folder."""

    path: Path
    working_folder: str
    images: np.ndarray

    def originals(self) -> Iterator[Original]:
        os.chdir(self.working_folder)
        return (_received(self.path)(image).original() for image in self.images.tolist())


def _decode(
    originals: list[Original] | _OfDataset, is_wanted: np.ndarray, preprocessing: AnyPreprocessing, folder: Path
) -> tuple[np.ndarray, Any]:
    """Runs in a worker. Returns the hashes, and the file of each array of pixels."""

    def write(pixels: np.ndarray) -> Path:
        with _using_space(path := folder / f"{uuid.uuid4().hex}.npy"):
            np.save(path, pixels)
        return path

    hashes, resized = [], []
    each = originals.originals() if isinstance(originals, _OfDataset) else originals
    for original, wanted in zip(each, is_wanted, strict=True):
        hashes.append(original.hash())
        if wanted:
            resized.append(preprocessing.resize_compactly(original.decoded()))
        else:
            original.check()
    return as_keys(b"".join(hashes)), jax.tree.map(write, stack_inputs(resized)) if resized else []


def _take_over(path: Path) -> np.ndarray:
    pixels = np.asarray(np.load(path, mmap_mode="r"))
    with contextlib.suppress(PermissionError):  # Windows removes no file that is mapped.
        path.unlink()
    return pixels


@contextlib.contextmanager
def _using_space(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent} ({files.cause(error)}); free space, or set TMPDIR.") from error
