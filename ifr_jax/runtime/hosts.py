"""Several processes on one run, and their meetings between its phases."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

from ifr_jax.errors import InputError, first_line
from ifr_jax.runtime.progress import activity

_FAILED = 2**64 - 1  # What a process that has failed brings to the next meeting.
_BLOCK_BYTES = 2**20  # Messages travel in blocks of one size, so that one program sends them all.

_log = logging.getLogger(__name__)


class _ElsewhereError(InputError):
    """Another process has failed, and every process knows."""


def gather(number: int) -> list[int]:
    """Waits for every process, and returns each one's 64-bit number. Raises if one has failed in `together`."""
    numbers = _gather(number)
    if _FAILED in numbers:
        raise _ElsewhereError(f"Process {numbers.index(_FAILED)} failed; its own output gives the cause.")
    return numbers


def all_agree(text: str) -> bool:
    """Waits for every process, and tells whether all gave the same text."""
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return len(set(gather(int.from_bytes(digest)))) == 1


def exchange(message: Any) -> list[Any]:
    """Waits for every process, and returns each one's message: lists and dicts of bytes, text and numbers."""
    packed = msgpack.packb(message)
    sizes, rounds = gather(len(packed)), []
    for start in range(0, max(sizes), _BLOCK_BYTES):
        block = packed[start : start + _BLOCK_BYTES].ljust(_BLOCK_BYTES)
        rounds.append(multihost_utils.process_allgather(np.frombuffer(block, np.uint8)))
    return [msgpack.unpackb(row[:size].tobytes()) for row, size in zip(np.hstack(rounds), sizes, strict=True)]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends the block when every process has finished it, and raises in all if it raised in any. It does not nest."""
    try:
        yield
    except _ElsewhereError:
        raise
    except Exception as error:
        if jax.process_count() > 1:
            _log.warning("Process %d failed, and waits for the others: %s", jax.process_index(), first_line(error))
        _gather(_FAILED)
        raise
    gather(0)


def _gather(number: int) -> list[int]:
    if jax.process_count() == 1:
        return [number]
    as_bytes = np.array([number], "<u8").view(np.uint8)  # Wider types are silently cut to 32 bits.
    with activity("waiting for the other processes"):
        gathered = multihost_utils.process_allgather(as_bytes)
    return np.ascontiguousarray(gathered).view("<u8").ravel().tolist()
