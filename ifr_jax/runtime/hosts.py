"""Several processes on one run, and their meetings between its phases."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

from ifr_jax.errors import InputError, check_integer, first_line

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_FAILED = 2**64 - 1  # What a process that has failed brings to the next meeting.
_BLOCK_BYTES = 2**20  # Messages travel in blocks of one size, so that one program sends them all.

_log = logging.getLogger(__name__)


class _ElsewhereError(InputError):
    """Another process has failed, and every process knows."""


def connect(coordinator: str | None, num_processes: int | None, process_id: int | None, detect: bool) -> None:
    """Joins the other processes, if any argument asks for that. Call this before JAX touches a device."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if not detect and not any(given):
        return
    if not detect and not all(given):
        raise InputError("Give all of --coordinator, --num-processes and --process-id, or else --detect-cluster.")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"The coordinator must be HOST:PORT, not {coordinator!r}.")
    if num_processes is not None:
        check_integer("--num-processes", num_processes, minimum=1)
    if process_id is not None:
        check_integer("--process-id", process_id, minimum=0, maximum=num_processes and num_processes - 1)

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # XLA shares out a GPU program's tuning among hosts, and so waits for ever for those that never compile it.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if host in _LOOPBACK else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other processes ({first_line(error)}); "
            "check --coordinator, --num-processes and --process-id."
        ) from error
    gather(0)  # On CPUs, a process may be only 30 s late for the first meeting.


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
    return np.ascontiguousarray(multihost_utils.process_allgather(as_bytes)).view("<u8").ravel().tolist()
