"""Has a worker process measure rows, and replaces it when a row fails or overruns."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from benchmarks.accelerator.report import FAILED, SKIPPED, Case, Row


class Measurer(Protocol):
    """What lives in the worker."""

    def describe(self) -> dict[str, Any]:
        """Returns what the report says of the machine and the work."""

    def rows(self, cases: Sequence[Case], last_start: float) -> Iterator[Row]:
        """Yields each case's row in order, and begins none after `time.time()` has passed `last_start`."""


class Supervisor:
    """Owns at most one worker at a time.

    Args:
        create: Called in each new worker, so it must pickle.
        deadline: The `time.time()` at which whatever is running is stopped.
        row_seconds: The longest wait for one row.
    """

    def __init__(self, create: Callable[[], Measurer], deadline: float, row_seconds: float) -> None:
        self._create, self._deadline, self._row_seconds = create, deadline, row_seconds
        self._worker: _Worker | None = None

    def describe(self) -> dict[str, Any]:
        """Returns the worker's description, or raises `TimeoutError` or `ChildProcessError` if none can start."""
        return self._ready_worker().description

    def rows(self, cases: Sequence[Case], last_start: float) -> Iterator[Row]:
        """Yields a row for every case, whatever becomes of the workers."""
        remaining = list(cases)
        while remaining and time.time() < min(last_start, self._deadline):
            for row in self._until_trouble(tuple(remaining), last_start):
                remaining.remove(row.case)
                yield row
        for case in remaining:
            yield Row(case, SKIPPED, {}, "not begun")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None

    def _until_trouble(self, cases: Sequence[Case], last_start: float) -> Iterator[Row]:
        """Ends with the first row that fails, since its worker may hold the device's memory, or a broken context."""
        current = cases[0]
        try:
            worker = self._ready_worker()
            worker.send((cases, last_start))
            for current in cases:  # noqa: B007 (The handlers read it.)
                row = worker.receive(min(self._deadline, time.time() + self._row_seconds))
                yield row
                if row.status == FAILED:
                    break
            else:
                return
        except TimeoutError:
            yield Row(current, SKIPPED, {}, "stopped unfinished")
        except (ChildProcessError, ConnectionError) as error:
            yield Row(current, FAILED, {}, str(error))
        self.close()

    def _ready_worker(self) -> "_Worker":
        if self._worker is None:
            self._worker = _Worker(self._create)
            self._worker.description = self._worker.receive(self._deadline)
        return self._worker


class _Worker:
    def __init__(self, create: Callable[[], Measurer]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(create, other_end))  # A daemon could start no decoders.
        self._process.start()
        other_end.close()
        self.description: dict[str, Any] = {}

    def send(self, message: Any) -> None:
        self._connection.send(message)

    def receive(self, deadline: float) -> Any:
        if not self._connection.poll(max(0, deadline - time.time())):
            raise TimeoutError("the time ran out")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(max(0, deadline - time.time()))
            raise ChildProcessError(f"the worker process ended with status {self._process.exitcode}") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(create: Callable[[], Measurer], connection: Connection) -> None:
    measurer = create()
    connection.send(measurer.describe())
    while True:
        for row in measurer.rows(*connection.recv()):
            connection.send(row)


def create_measurer(scratch: Path, is_tiny: bool) -> Measurer:
    """Returns the real measurer, which keeps its images, features and compiled programs in `scratch`."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX would take 75% of the GPU that PyTorch shares.
    os.environ.setdefault("EPATH_USE_TF", "0")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore of the system's, which a stopped worker would leak.

    from benchmarks.accelerator.measuring import DeviceMeasurer
    from benchmarks.accelerator.workload import Workload, choose_size
    from ifr_jax.runtime.compilation import cache_programs

    cache_programs(str(scratch))
    return DeviceMeasurer(Workload(choose_size(is_tiny), scratch))
