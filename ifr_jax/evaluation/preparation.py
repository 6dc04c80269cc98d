"""Opens and checks all that an evaluation needs, before any episode runs."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from ifr_jax.core.method import Method
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import name_sources, without_options
from ifr_jax.data.sources.feature_files import is_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.checks import check_counts, locate_datasets, validate_steps, validate_workdir
from ifr_jax.evaluation.compiling import Options
from ifr_jax.evaluation.edits import describe_code
from ifr_jax.evaluation.from_files import FileSupplier
from ifr_jax.evaluation.from_images import ImageSupplier
from ifr_jax.evaluation.grid import plan_search
from ifr_jax.evaluation.journal import Journal
from ifr_jax.evaluation.runner import Runner
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.supply import BackboneChoice, Supplier
from ifr_jax.evaluation.variants import Lineup
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.runtime.caches import cache_folder
from ifr_jax.runtime.memory import Budget
from ifr_jax.runtime.precision import PRECISIONS
from ifr_jax.storage.descriptions import describe
from ifr_jax.storage.paths import AnyPath, Location


class Prepared(NamedTuple):
    """An evaluation that is ready to run, with a runner for each dataset."""

    runners: list[Runner]
    journal: Journal
    options: Options
    datasets: Mapping[str, Dataset]
    folder: AnyPath | None


def check_ahead(*, grid: Any = None, validation: Any = None, **arguments: Any) -> None:
    """Refuses now what `evaluate` would refuse of these arguments, all of which are given, when its turn came."""
    if search := plan_search(arguments, grid, validation):
        check_ahead(**search.validating)
        arguments["methods"] = search.stand_ins()
    with contextlib.ExitStack() as stack:
        for runner in prepare(stack, **arguments).runners:
            runner.check_every_image()


def prepare(
    stack: contextlib.ExitStack,
    *,
    datasets: Location | Sequence[Location],
    methods: str | Sequence[str] | Mapping[str, Method],
    backbone: Location | nnx.Module,
    image_size: int | None,
    preprocessing: Mapping[str, Any] | None,
    pooling: str | None,
    protocol: str,
    queries: str,
    names: bool,
    split: str,
    num_episodes: int,
    seed: int,
    num_seeds: int,
    steps: Iterable[int],
    trained_on: str | Sequence[str],
    per_dataset: Mapping[str, Mapping[str, Method]] | None,
    keep_predictions: bool,
    precision: str,
    head_precision: str,
    batch_size: int | None,
    device_memory_gb: float | None,
    host_memory_gb: float | None,
    cache_dir: Location | None,
    workdir: Location | None,
    searches: Mapping[str, Any] | None = None,
) -> Prepared:
    """Takes the arguments of `evaluate`, with what any grid chose in place of the grid.

    The work folder is held, and the cache open, until the stack is left.
    """
    check_counts(num_episodes, seed, num_seeds, batch_size)
    if not isinstance(names, bool):
        raise InputError(f"names must be True or False, not {names!r}.")
    check_choice("head_precision", head_precision, PRECISIONS)
    options = Options(head_precision, batch_size, Budget.of(device_memory_gb, host_memory_gb))
    steps, rules, seeds = validate_steps(steps), Protocol.named(protocol, queries), range(seed, seed + num_seeds)
    sources = name_sources(locate_datasets(datasets))
    folder = validate_workdir(workdir, map(without_options, sources.values()))
    stack.enter_context(hold_workdir(folder))
    lineup = Lineup.of(methods, per_dataset or {}, list(sources))
    supplier = _open(sources, split, cache_dir, options.budget)
    samplers = {name: {s: Sampler(name, supplier.datasets[name], rules, s) for s in seeds} for name in sources}

    journal = Journal(folder)
    if (stored := journal.stored_experiment) is not None:  # Defaults may have changed since the run began.
        lineup = lineup.resume(stored["config"])
    choice = BackboneChoice(backbone, image_size, preprocessing, pooling, precision, names)
    supplies, lineup, backbone_config, record = supplier.supply(stack, choice, lineup, stored)
    config = {
        "datasets": list(sources.values()),
        **lineup.describe(),
        "searches": searches or {},
        **backbone_config,
        "precision": precision,
        "head_precision": head_precision,
        "protocol": protocol,
        "queries": queries,
        "names": choice.names,
        "split": split,
        "num_episodes": num_episodes,
        "seed": seed,
        "num_seeds": num_seeds,
        "steps": steps,
        "trained_on": [trained_on] if isinstance(trained_on, str) else list(trained_on),
    }
    journal.claim(describe({"config": config, **record}), lineup.in_use())
    if folder is not None:
        sizes = {name: samplers[name][seed](0).sizes for name in sources}
        journal.claim_code(describe_code({name: lineup.on(name) for name in sources}, sizes, supplies))

    numbers = range(num_seeds * num_episodes)
    runners = [
        Runner(
            dataset=name,
            schedule=Schedule(samplers[name], num_episodes),
            numbers=numbers[jax.process_index() :: jax.process_count()],
            supply=supplies[name],
            methods=lineup.variants(name, steps),
            journal=journal,
            options=options,
            keeps_predictions=keep_predictions,
        )
        for name in sources
    ]
    for runner in runners:
        runner.check()
    return Prepared(runners, journal, options, supplier.datasets, folder)


def _open(sources: Mapping[str, str], split: str, cache_dir: Location | None, budget: Budget) -> Supplier:
    """A run has one backbone or none, so its datasets are all images or all features."""
    given = [name for name, location in sources.items() if is_feature_file(location)]
    if not given:
        return ImageSupplier(sources, split, cache_folder(cache_dir), budget)
    if others := [name for name in sources if name not in given]:
        raise InputError(
            f"{given[0]} holds features, and {others[0]} does not; evaluate them apart, or `ifr embed` the images."
        )
    return FileSupplier(sources, split)
