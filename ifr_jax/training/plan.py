"""What a training run is to do."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ifr_jax.backbones.contract import Backbone
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.fields import check_limits, setting
from ifr_jax.runtime.caches import cache_folder
from ifr_jax.runtime.precision import PRECISION, PRECISIONS
from ifr_jax.training.objective import Objective

_MAX_INT32 = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does besides its objective. Without validation datasets, its result is the last backbone.

    Attributes:
        precision: Of the products in a step: "highest"; or "tf32" or "mixed", which round their inputs to TF32 or to
            bfloat16. Weights, optimiser state, norms and sums are float32 with any, and validation is at "highest".
        device_memory_gb, host_memory_gb: What validation may plan to use, as for `evaluate`.
    """

    datasets: tuple[str, ...] = ()
    num_steps: int = setting(1_000, minimum=1, maximum=_MAX_INT32)
    seed: int = setting(0, maximum=_MAX_INT32)
    checkpoint_every: int = setting(1_000, minimum=1, maximum=_MAX_INT32)
    validation_datasets: tuple[str, ...] = ()
    validation_protocol: str = "standard"
    validation_episodes: int = setting(200, minimum=1, maximum=_MAX_INT32)
    precision: str = setting(PRECISION, choices=PRECISIONS)
    device_memory_gb: float | None = None
    host_memory_gb: float | None = None

    def __post_init__(self) -> None:
        check_limits(self)

    def open_training(self) -> dict[str, Dataset]:
        """Opens the training split of each dataset, by name."""
        return _open_split(self.datasets, "train")

    def open_validation(self) -> dict[str, Dataset]:
        """Opens the validation split of each validation dataset, by name."""
        return _open_split(self.validation_datasets, "valid") if self.validation_datasets else {}


class Run(NamedTuple):
    """What to train.

    Attributes:
        is_random: Such a backbone is known by the seed, since other hardware may round it otherwise.
        pooling: None stands for the mean if the work folder began with it, and otherwise for the backbone's own.
    """

    objective: Objective
    backbone: Backbone
    plan: Plan
    is_random: bool
    pooling: str | None = None


def _open_split(locations: Sequence[str], split: str) -> dict[str, Dataset]:
    sources = name_sources([locate(location) for location in locations])
    return {name: open_dataset(location, split, cache_folder()) for name, location in sources.items()}
