"""Turns cases into rows, inside the worker."""

import functools
import os
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import torch

from benchmarks.accelerator import episodes, images, parity, pytorch
from benchmarks.accelerator.cases import EPISODES, FAILED, IMAGES, MISMATCHED, PARITY, PASSED, SKIPPED, Case, Row
from benchmarks.accelerator.workload import HEAD_BACKBONE, Workload
from ifr_jax.evaluation.experiment import describe_environment
from ifr_jax.runtime.devices import CPU, GIGABYTE, Budget, device_policy, in_threads, num_cores

_MEASURES = {PARITY: parity.measure, IMAGES: images.measure, EPISODES: episodes.measure}

_MAX_CHECKS_AT_ONCE = 8
_BYTES_FOR_A_CHECK = 7 * GIGABYTE  # On an accelerator, where a backbone runs on a whole batch.

_CPU_NOTE = (
    "On a CPU, XLA does not round the inputs of matrix products. So `tf32`, and `mixed` for methods, are checked "
    "but not timed, and passing says little of their accuracy on a GPU."
)
_PROCESSORS = Path("/proc/cpuinfo")


class DeviceMeasurer:
    """Measures on the device that JAX finds."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def describe(self) -> dict[str, Any]:
        size, environment, placement = self._workload.size, describe_environment(), pytorch.placement()
        notes = [placement.note] if placement.note else []
        hardware = environment["hardware"]
        if hardware["platform"] == "cpu":
            hardware["device"] = _processor_name() or hardware["device"]
            notes.append(_CPU_NOTE)
        if "JAX_COMPILATION_CACHE_DIR" in os.environ:
            notes.append("JAX_COMPILATION_CACHE_DIR is set, so compilation may be only loading from that cache.")
        return {
            "hardware": hardware,
            "versions": environment["versions"] | {"torch": str(torch.__version__)},
            "size": size.name,
            "policy": "cpu" if device_policy() is CPU else "accelerator",
            "backbones": {name: f"{network} at {side} px" for name, (network, side) in size.networks.items()},
            "head_backbone": HEAD_BACKBONE,
            "photograph": size.photograph,
            "episode": size.episode._asdict(),
            "checks_at_once": _checks_at_once(),
            "notes": notes,
        }

    def rows(self, cases: Sequence[Case], last_start: float) -> Iterator[Row]:
        """Checks are mostly compilation, so they share the cores. What is timed runs alone."""
        measure = functools.partial(self._row, last_start=last_start)
        if all(case.table == PARITY for case in cases):
            return in_threads(measure, cases, _checks_at_once())
        return map(measure, cases)

    def _row(self, case: Case, last_start: float) -> Row:
        if time.time() > last_start:
            return Row(case, SKIPPED, {}, "not begun")
        figures: dict[str, Any] = {}
        try:
            for found in _MEASURES[case.table](case, self._workload):
                figures |= found
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).partition("\n")[0]
            return Row(case, FAILED, figures, f"{type(error).__name__}: {first_line}")
        if case.table != PARITY:
            torch.cuda.empty_cache()  # So that JAX can have the memory.
        elif not figures["error"] <= figures["tolerance"]:  # Nor is NaN within it.
            return Row(case, MISMATCHED, figures, "the error exceeds the tolerance")
        return Row(case, PASSED, figures)


def _processor_name() -> str | None:
    """JAX calls any processor "cpu"."""
    listing = _PROCESSORS.read_text() if _PROCESSORS.exists() else ""
    found = re.search(r"^model name\s*: (.+)", listing, re.MULTILINE)
    return found[1] if found else None


def _checks_at_once() -> int:
    most = min(num_cores(), _MAX_CHECKS_AT_ONCE)
    if jax.default_backend() == "cpu":
        return most
    return max(1, min(most, Budget.of().device // _BYTES_FOR_A_CHECK))
