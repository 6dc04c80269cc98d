"""Sets a worker process up, before it imports JAX."""

import os
import threading
from pathlib import Path

from tqdm import tqdm

from benchmarks.accelerator.supervisor import Measurer


def create_measurer(scratch: Path, is_tiny: bool) -> Measurer:
    """Returns the real measurer, which keeps its images, features and compiled programs in `scratch`."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX would take 75% of the GPU that PyTorch shares.
    os.environ.setdefault("EPATH_USE_TF", "0")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore of the system's, which a stopped worker would leak.

    from benchmarks.accelerator.measuring import DeviceMeasurer
    from benchmarks.accelerator.sizes import choose_size
    from benchmarks.accelerator.workload import Workload
    from ifr_jax.runtime.compilation import cache_programs

    cache_programs(str(scratch))
    return DeviceMeasurer(Workload(choose_size(is_tiny), scratch))
