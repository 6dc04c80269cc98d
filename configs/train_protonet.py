"""ProtoNet on Omniglot, from random weights: a grey Conv-4, in episodes of 60 rotated characters at one shot.

ifr train --config=train_protonet --config.data_dir=DATA --workdir=runs/protonet

`DATA/omniglot` holds `images_background` and `images_evaluation`. To take about 70 minutes on one core, the run is
shorter than the paper's, and its rate starts twice as high and falls along a cosine. It leaves out the validation
characters, which the paper trains on too.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "meta"
    config.architecture = "conv4"
    config.conv4 = {"grey": True}
    config.datasets = config.validation_datasets = "omniglot@preset=vinyals@rotations=4"
    config.validation_protocol = "20way1shot"
    config.num_steps = 5_000
    config.checkpoint_every = 500
    config.validation_episodes = 100
    config.meta = {
        "method": "protonet",
        "ways": 60,
        "shots": 1,
        "queries": 5,
        "batch_statistics": True,
        "weight_optimizer": "adam",
        "learning_rate": 2e-3,
        "weight_decay": 0.0,
        "restart_steps": 5_000,
        "rate_floor": 0.02,
    }
    return config
