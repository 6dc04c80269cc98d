"""URL's multi-domain network, from the teachers of `train_supervised`.

ifr train --config=train_distillation --config.data_dir=RECORDS --config.weights_dir=runs/teachers --workdir=runs/url
"""

from ml_collections import ConfigDict

from ifr_jax.configs.table1 import SEEN


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "distillation"
    config.datasets = config.validation_datasets = SEEN
    config.num_steps = 240_000
    config.checkpoint_every = 3_000
    config.distillation = {
        "teachers": SEEN,
        "batch_shares": (7, 1, 1, 1, 1, 1, 1, 1),
        "weights": (4, 1, 1, 1, 1, 1, 1, 1),
        "periods": (5, 2, 1, 1, 1, 2, 2, 1),
    }
    return config
