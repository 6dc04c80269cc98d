"""From images' bytes to resized pixels, in this process or, to keep up with an accelerator, in others."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor

from ifr_jax.backbones.joint_preprocessing import AnyPreprocessing, Inputs
from ifr_jax.errors import InputError
from ifr_jax.features.originals import Original
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.threads import num_readers

_MIN_IMAGES_FOR_WORKERS = 4096  # Fewer do not repay their start.
_WORKER_BYTES = 2 * 10**8

Decoder = Callable[[Sequence[Original]], list[Inputs]]


@contextlib.contextmanager
def decoder(preprocessing: AnyPreprocessing, num_images: int, host_bytes: int) -> Iterator[Decoder]:
    """Yields a function that threads may share. Much of a small image's work holds Python's lock, hence workers."""
    work = functools.partial(_resized, preprocessing)
    num_workers = min(num_readers(), host_bytes // _WORKER_BYTES)
    if not (device_policy().decodes_in_workers and num_images >= _MIN_IMAGES_FOR_WORKERS and num_workers > 1):
        yield work
        return

    import loky  # Unlike the standard library's pool, it does not run the user's script again in each worker.

    try:
        with loky.ProcessPoolExecutor(num_workers, env={"JAX_PLATFORMS": "cpu"}) as workers:
            yield lambda images: workers.submit(work, images).result()
    except BrokenExecutor as error:
        raise InputError("A process that decodes images died, perhaps out of memory; lower host_memory_gb.") from error


def _resized(preprocessing: AnyPreprocessing, images: Sequence[Original]) -> list[Inputs]:
    return [preprocessing.resize_compactly(image.decoded()) for image in images]
