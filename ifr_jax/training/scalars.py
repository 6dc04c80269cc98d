"""Metrics for TensorBoard."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter


class Scalars:
    """Writes to a folder, if there is one. After `close`, which alone waits for the disk, it starts a new file."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._writer: SummaryWriter | None = None

    def __call__(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        # `purge_step` hides what a killed run wrote from this step on. Without a suffix, names are only to the second.
        self._writer = self._writer or SummaryWriter(
            str(self._folder), purge_step=step, flush_secs=10, filename_suffix=f".{time.time_ns()}"
        )
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None
