"""Opens and checks all that an evaluation needs, before any episode runs."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from ifr_jax.backbones.contract import pooling_to_resume
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.core.method import Method
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import locate, name_sources, open_dataset, without_options
from ifr_jax.errors import check_choice
from ifr_jax.evaluation.checks import check_counts, validate_steps, validate_workdir
from ifr_jax.evaluation.compiling import Options
from ifr_jax.evaluation.depth import choose_decoding
from ifr_jax.evaluation.edits import describe_code
from ifr_jax.evaluation.experiment import Experiment, describe_experiment
from ifr_jax.evaluation.journal import Journal
from ifr_jax.evaluation.runner import Runner
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.variants import Lineup
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import source_in
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.caches import cache_folder
from ifr_jax.runtime.memory import Budget
from ifr_jax.runtime.precision import PRECISIONS
from ifr_jax.storage.paths import AnyPath, Location


class Prepared(NamedTuple):
    """An evaluation that is ready to run, with a runner for each dataset."""

    runners: list[Runner]
    journal: Journal
    options: Options
    experiment: Experiment
    folder: AnyPath | None


def check_ahead(**arguments: Any) -> None:
    """Refuses now what `evaluate` would refuse of these arguments, all of which are given, when its turn came."""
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
    split: str,
    num_episodes: int,
    seed: int,
    num_seeds: int,
    steps: Iterable[int],
    trained_on: str | Sequence[str],
    per_dataset: Mapping[str, Mapping[str, Method]] | None,
    precision: str,
    head_precision: str,
    batch_size: int | None,
    device_memory_gb: float | None,
    host_memory_gb: float | None,
    cache_dir: Location | None,
    workdir: Location | None,
) -> Prepared:
    """Takes the arguments of `evaluate`. The work folder is held, and the cache open, until the stack is left."""
    check_counts(num_episodes, seed, num_seeds, batch_size)
    check_choice("head_precision", head_precision, PRECISIONS)
    options = Options(head_precision, batch_size, Budget.of(device_memory_gb, host_memory_gb))
    steps, rules, seeds = validate_steps(steps), Protocol.named(protocol), range(seed, seed + num_seeds)
    given = [datasets] if isinstance(datasets, str | os.PathLike) else datasets
    sources = name_sources([locate(dataset) for dataset in given])
    folder = validate_workdir(workdir, map(without_options, sources.values()))
    stack.enter_context(hold_workdir(folder))
    lineup = Lineup.of(methods, per_dataset or {}, list(sources))
    cache_dir = cache_folder(cache_dir)
    opened = {name: open_dataset(location, split, cache_dir) for name, location in sources.items()}
    samplers = {name: {s: Sampler(name, opened[name], rules, s) for s in seeds} for name in sources}

    journal = Journal(folder)
    if (stored := journal.stored_experiment) is not None:  # Defaults may have changed since the run began.
        pooling = pooling_to_resume(pooling, stored["config"]["pooling"])
        lineup = lineup.resume(stored["config"])
    embedder = Embedder(as_backbone(backbone, image_size, preprocessing, pooling), precision, options.budget)
    lineup = lineup.for_backbone(embedder.backbone)
    cache = stack.enter_context(contextlib.closing(FeatureCache(cache_dir, embedder.fingerprint)))
    decodings = {name: choose_decoding(name, dataset, stored, cache) for name, dataset in opened.items()}
    config = {
        "datasets": list(sources.values()),
        **lineup.describe(),
        "backbone": str(backbone) if isinstance(backbone, str | os.PathLike) else type(backbone).__name__,
        "image_size": embedder.preprocessing.image_size,
        "pooling": embedder.backbone.facts.pooling,
        "precision": precision,
        "head_precision": head_precision,
        "protocol": protocol,
        "split": split,
        "num_episodes": num_episodes,
        "seed": seed,
        "num_seeds": num_seeds,
        "steps": steps,
        "trained_on": [trained_on] if isinstance(trained_on, str) else list(trained_on),
    }
    experiment = describe_experiment(config, embedder, opened, decodings)
    journal.claim(experiment, lineup.in_use())
    if folder is not None:
        sizes = {name: samplers[name][seed](0).sizes for name in sources}
        journal.claim_code(describe_code({name: lineup.on(name) for name in sources}, sizes, embedder))

    numbers = range(num_seeds * num_episodes)
    readers = {name: functools.partial(source_in, opened[name], decoding=decodings[name]) for name in sources}
    runners = [
        Runner(
            dataset=name,
            schedule=Schedule(samplers[name], num_episodes),
            numbers=numbers[jax.process_index() :: jax.process_count()],
            store=FeatureStore(name, readers[name], dataset.num_images, embedder, cache),
            methods=lineup.variants(name, steps),
            journal=journal,
            options=options,
        )
        for name, dataset in opened.items()
    ]
    for runner in runners:
        runner.check()
    return Prepared(runners, journal, options, experiment, folder)
