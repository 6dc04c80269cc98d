"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm

_TERMINAL_SECONDS, _LOG_FILE_SECONDS, _MAX_SECONDS = 0.2, 30, 60  # Between two updates.


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """Returns a bar on standard error, which writes seldom when that is a log file."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=_TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        maxinterval=_MAX_SECONDS,
        disable=not total,
        **options,
    )
