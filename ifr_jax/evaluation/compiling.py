"""Compiles a program for each group of episodes, with a batch size that does not depend on how many remain."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from ifr_jax.core.method import Needs
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.batching import Program
from ifr_jax.evaluation.planning import Group
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.table import Table
from ifr_jax.runtime.memory import Budget
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.programs import compile_all
from ifr_jax.runtime.threads import num_threads

_BUSY_BYTES = 2**30  # A call that works on this much is taken to fill a device, so that a larger one gains nothing.


class Options(NamedTuple):
    """How heads are run. A `batch_size` is for one device."""

    precision: str
    batch_size: int | None
    budget: Budget


def usual_batch_size(schedule: Schedule, num_devices: int) -> int:
    """Returns a device's batch if memory allows: no more than its even share of one bucket's episodes."""
    return min(device_policy().episodes_per_batch, math.ceil(len(schedule) / num_devices / schedule.num_buckets))


def compile_groups(
    dataset: str, groups: Sequence[Group], tables: Mapping[Needs, Table], schedule: Schedule, options: Options
) -> list[Program]:
    """Returns each group's program. Every process must call this."""

    def program(group: Group, bucket: Sizes, batch_size: int) -> Program:
        return Program(group.methods, tables[group.table_needs], bucket, batch_size, options.precision)

    by_name = {group.name: group for group in groups}
    per_device = math.ceil(len(schedule) / jax.device_count())
    usual = usual_batch_size(schedule, jax.device_count())
    sizes = dict.fromkeys(by_name, min(options.batch_size or usual, per_device))
    if options.batch_size is None and usual > 1:
        trials = {name: functools.partial(program, group, schedule.largest, 1) for name, group in by_name.items()}
        allowed = min(_BUSY_BYTES, options.budget.calls // num_threads())
        for name, trial in compile_all(dataset, trials).items():
            sizes[name] = min(sizes[name], max(1, allowed // trial.working_bytes))

    # Methods that read more of an image tend to compile for longer. Begun last, they would leave other cores idle.
    widest_first = sorted(groups, key=lambda group: tables[group.table_needs].row_bytes, reverse=True)
    jobs = {f"{g.name} {g.bucket}": functools.partial(program, g, g.bucket, sizes[g.name]) for g in widest_first}
    compiled = compile_all(dataset, jobs)
    programs = [compiled[f"{g.name} {g.bucket}"].with_methods(g.methods) for g in groups]
    for group, done in zip(groups, programs, strict=True):
        options.budget.check(f"A call of {group.first_variant.name}", done.working_bytes, options.budget.calls)
    return programs
