"""Several processes on one run: how they join, which GPUs each takes, and how they meet between its phases."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

from ifr_jax.errors import InputError, check_integer, first_line
from ifr_jax.runtime.progress import activity

_FAILED = 2**64 - 1  # What a process that has failed brings to the next meeting.
_BLOCK_BYTES = 2**20  # Messages travel in blocks of one size, so that one program sends them all.

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_MEETING_SECONDS = 14 * 24 * 60 * 60
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

XLA_FLAGS = (
    # XLA shares out a GPU program's tuning among hosts, and so waits for ever for those that never compile it.
    "--xla_gpu_shard_autotuning=false",
    # By default a CPU host fails after waiting 30 minutes for another. A dead host is noticed by its heartbeat.
    f"--xla_cpu_collective_timeout_seconds={_MEETING_SECONDS}",
)

_log = logging.getLogger(__name__)


class _ElsewhereError(InputError):
    """Another process has failed, and every process knows."""


@activity("joining the other processes")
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
    device_ids = local_device_ids(os.environ)

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    os.environ["XLA_FLAGS"] = xla_flags(os.environ.get("XLA_FLAGS", ""))
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=device_ids,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if host in _LOOPBACK else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other processes ({first_line(error)}); "
            "check --coordinator, --num-processes and --process-id."
        ) from error
    gather(0)  # On CPUs, a process may be only 30 s late for the first meeting.


def xla_flags(own: str) -> str:
    """Puts our flags before the user's own, since XLA keeps a flag's last value."""
    if own.strip() and not own.lstrip().startswith("-"):  # XLA then reads the flags from the file of that name.
        try:
            with open(own, encoding="utf-8") as file:
                own = file.read()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"XLA_FLAGS must hold flags or name a file of them, not {own!r}.") from error
    return " ".join([*XLA_FLAGS, own]).strip()


def local_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Chooses this process's GPUs. JAX's own choice is right only for one process to a GPU, where each sees them all.

    Returns:
        Positions among the GPUs that the process sees, for `jax.distributed.initialize`. An empty list takes them
        all. None, outside SLURM and Open MPI, leaves the choice to JAX.
    """
    if chosen := environment.get("JAX_LOCAL_DEVICE_IDS"):
        if not all(number.strip().isdecimal() for number in chosen.split(",")):
            raise InputError(f"JAX_LOCAL_DEVICE_IDS must be numbers with commas between them, not {chosen!r}.")
        return [int(number) for number in chosen.split(",")]

    # Open MPI comes first: inside a SLURM job, the variables about tasks describe its daemons.
    if "OMPI_COMM_WORLD_LOCAL_RANK" in environment:
        rank = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
        num_tasks, gpus_per_task = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"]), 0
    elif "SLURM_LOCALID" in environment and "SLURM_STEP_TASKS_PER_NODE" in environment:
        rank = int(environment["SLURM_LOCALID"])
        num_tasks, gpus_per_task = _most_tasks_on_a_node(environment), _gpus_per_task(environment)
    else:
        return None

    if num_tasks == 1:
        return []
    gpus_on_node = int(environment.get("SLURM_GPUS_ON_NODE") or 0)
    num_visible = _num_listed_gpus(environment) or gpus_per_task or gpus_on_node
    if not num_visible:
        return [rank]

    sees_only_its_own = num_visible == gpus_per_task or num_visible * num_tasks <= gpus_on_node
    if sees_only_its_own:
        return []
    share = max(1, num_visible // num_tasks)
    first = rank * share % num_visible
    return list(range(first, first + share))


def _num_listed_gpus(environment: Mapping[str, str]) -> int:
    return next((len(environment[name].split(",")) for name in _VISIBLE_GPUS if environment.get(name)), 0)


def _most_tasks_on_a_node(environment: Mapping[str, str]) -> int:
    """Reads counts such as `4(x2),3`. The fullest node sets every share, because processes need equal shares."""
    return max(int(count.partition("(")[0]) for count in environment["SLURM_STEP_TASKS_PER_NODE"].split(","))


def _gpus_per_task(environment: Mapping[str, str]) -> int:
    """Returns how many GPUs SLURM was asked to give each task, or 0."""
    if request := environment.get("SLURM_GPUS_PER_TASK"):  # Such as `2`, or `h100:1,a100:1`.
        return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", request)))
    request = environment.get("SLURM_TRES_PER_TASK", "")  # Such as `cpu=8,gres/gpu:h100=2`, or `gres:gpu:2`.
    return sum(map(int, re.findall(r"gres[/:]gpu(?::[^,:=]+)?[:=](\d+)(?=,|$)", request)))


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
