"""One narrow ResNet from an Omniglot teacher and a CIFAR-100 one, for a CPU.

ifr train --config=train_distillation_small --config.data_dir=DATA --config.weights_dir=runs --workdir=runs/both
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "train_supervised_small"
    config.objective = "distillation"
    config.datasets = "omniglot_train,cifar100_train"
    config.validation_datasets = "omniglot_val,cifar100_val"
    config.num_steps = 2_000
    config.distillation = {
        "teachers": "omniglot,cifar100",
        "learning_rate": 0.1,
        "restart_steps": 2_000,
        "shift": 3,
        "color_jitter": False,
    }
    return config
