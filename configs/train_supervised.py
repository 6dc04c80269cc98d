"""URL's single-domain networks: a run for each of Meta-Dataset's eight training datasets.

ifr train --config=train_supervised --config.data_dir=RECORDS --workdir=runs/teachers
"""

from ml_collections import ConfigDict

from ifr_jax.configs.table1 import SEEN


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.num_steps = 240_000
    config.checkpoint_every = 3_000
    config.sweep = {name: {"datasets": name, "validation_datasets": name} for name in SEEN}
    return config
