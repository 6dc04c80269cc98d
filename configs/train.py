"""The keys of `ifr train`, at their defaults. Other training configs are laid over this one.

ifr train --config=train --config.datasets=FOLDER --workdir=runs/mine
"""

import dataclasses

from ml_collections import ConfigDict, config_dict

from ifr_jax.training.objective import Plan


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(Plan()))
    config.objective = "supervised"
    config.data_dir = config_dict.placeholder(str)
    config.weights_dir = config_dict.placeholder(str)
    config.backbone = ""
    config.architecture = "resnet"
    config.image_size = config_dict.placeholder(int)
    config.preprocessing = {}
    config.pooling = config_dict.placeholder(str)  # "embedding" or "mean". A resumed run keeps its own.
    config.sweep = {}
    config.runs = ""
    return config
