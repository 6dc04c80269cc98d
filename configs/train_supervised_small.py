"""A narrow ResNet on Omniglot, for a CPU.

ifr train --config=train_supervised_small --config.data_dir=DATA --workdir=runs/omniglot
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.datasets = "omniglot_train"
    config.validation_datasets = "omniglot_val"
    config.validation_episodes = 50
    config.image_size = 32
    config.preprocessing = {"interpolation": "bilinear"}
    config.resnet = {"width": 16}
    config.num_steps = 2_500
    config.checkpoint_every = 500
    config.supervised = {"learning_rate": 0.1, "restart_steps": 2_500, "shift": 3, "color_jitter": False}
    return config
