"""Reads each step's metrics a little late, so that the devices always have a step to go on with."""

import collections

import jax
import numpy as np
from tqdm import tqdm

from ifr_jax.errors import InputError
from ifr_jax.training.objective import Metrics
from ifr_jax.training.scalars import Scalars

STEPS_IN_FLIGHT = 3
"""The most that have been started and not yet read. Each holds its batch on the devices."""

_LOG_EVERY = 10


class DivergenceError(InputError):
    """A step's loss, gradient or weights are not finite."""


class Monitor:
    """Checks the metrics of every step, in order, and logs some."""

    def __init__(self, log: Scalars, bar: tqdm, num_steps: int) -> None:
        self._log, self._bar, self._num_steps = log, bar, num_steps
        self._unread: collections.deque[tuple[int, Metrics]] = collections.deque()

    def add(self, step: int, metrics: Metrics) -> None:
        """Takes the metrics of a step that has been started, and waits only until there is room for another."""
        self._unread.append((step, jax.copy_to_host_async(metrics)))
        if len(self._unread) == STEPS_IN_FLIGHT:
            self._read_oldest()

    def catch_up(self) -> None:
        """Waits for every step. If this returns, none has diverged."""
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, metrics = self._unread.popleft()
        values = jax.device_get(metrics)
        if bad := [name for name, value in values.items() if not np.isfinite(value)]:
            jax.block_until_ready(list(self._unread))  # No process may leave while the others need it for a step.
            raise DivergenceError(f"At step {step:,} the {', '.join(bad)} became non-finite; lower the learning rate.")
        self._bar.set_postfix(loss=f"{values['loss']:.4g}", refresh=False)
        self._bar.update()
        if step % _LOG_EVERY == 0 or step in (1, self._num_steps):
            self._log(step, values)
