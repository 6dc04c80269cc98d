"""MAML on Omniglot at 5 ways and one shot, from a random grey Conv-4, with the paper's one step at a rate of 0.4.

ifr train --config=train_maml --config.data_dir=DATA --workdir=runs/maml

Give the work folder as both the method and the backbone, or use its `evaluate.json`.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "train_protonet"
    config.validation_protocol = "5way1shot"
    config.meta = {"method": "maml", "ways": 5, "batch_size": 8, "batch_statistics": False, "learning_rate": 1e-3}
    config.maml = {"learning_rate": 0.4, "num_steps": 1}
    return config
