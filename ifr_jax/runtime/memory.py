"""How much memory a run may plan to use, and what to say when there is less."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import NamedTuple

import jax

from ifr_jax.errors import InputError

GIGABYTE = 10**9

_STEPS_PER_GIGABYTE = 10**4  # In a message.
_ACCELERATOR_SHARE = 0.75  # The rest is for weights, and for the gaps between arrays.
_CPU_BYTES = _HOST_BYTES_PER_DEVICE = 2 * GIGABYTE


class Budget(NamedTuple):
    """Bytes for images and features on their way through a run. Weights and compiled programs come on top.

    Attributes:
        device: On each device. The table of features gets one half, and the calls in flight the other.
        host: In this process, besides.
        is_strict: Whether the user chose `device`, so that not even a single episode may exceed it.
    """

    device: int
    host: int
    is_strict: bool = False

    @classmethod
    def of(cls, device_memory_gb: float | None = None, host_memory_gb: float | None = None) -> "Budget":
        """Checks the user's figures, and chooses those that are None."""
        statistics = jax.local_devices()[0].memory_stats() or {}
        usual = _ACCELERATOR_SHARE * statistics["bytes_limit"] if "bytes_limit" in statistics else _CPU_BYTES
        device = _in_bytes("device_memory_gb", device_memory_gb, usual)
        host = _in_bytes("host_memory_gb", host_memory_gb, _HOST_BYTES_PER_DEVICE * jax.local_device_count())
        return cls(device, host, is_strict=device_memory_gb is not None)

    @property
    def table(self) -> int:
        return self.device // 2

    @property
    def calls(self) -> int:
        return self.device - self.table

    def check(self, what: str, needed: int, allowed: int) -> None:
        """Refuses a budget of the user's whose share of `allowed` bytes is too small for something."""
        if self.is_strict and needed > allowed:
            enough = math.ceil(_STEPS_PER_GIGABYTE * 2 * needed / GIGABYTE) / _STEPS_PER_GIGABYTE
            raise InputError(f"{what} does not fit in device_memory_gb; raise it to {enough:g} or more.")

    def remedies(self, sets_batch_size: bool) -> tuple[str, str]:
        """Names what to lower if the device runs out of memory, and what if the host does."""
        on_device = f"device_memory_gb (now {self.device / GIGABYTE:.3g})"
        on_host = f"host_memory_gb (now {self.host / GIGABYTE:.3g})"
        on_device = f"batch_size or {on_device}" if sets_batch_size else on_device
        return f"{on_device}, or else image_size", on_host


def working_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that one call takes on each device, besides its arguments, or 1 if that is not told."""
    usage = compiled.memory_analysis()
    return max(1, usage.temp_size_in_bytes + usage.output_size_in_bytes) if usage else 1


def bytes_of(tree: object) -> int:
    """Returns the size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


@contextlib.contextmanager
def if_exhausted_lower(on_device: str, on_host: str) -> Iterator[None]:
    """Turns running out of memory into one line that names these settings."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"The host ran out of memory; lower {on_host}.") from error
    except (RuntimeError, ValueError) as error:  # JAX raises either, by where the allocation failed.
        if isinstance(error, InputError) or not any(s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise InputError(f"The device ran out of memory; lower {on_device}.") from error


def _in_bytes(name: str, gigabytes: float | None, usual_bytes: float) -> int:
    if gigabytes is None:
        return int(usual_bytes)
    if isinstance(gigabytes, bool) or not (isinstance(gigabytes, numbers.Real) and 0 < gigabytes < math.inf):
        raise InputError(f"{name} must be a number above 0, not {gigabytes!r}.")
    return int(gigabytes * GIGABYTE)
