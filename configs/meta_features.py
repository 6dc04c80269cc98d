"""Meta-trains a method on frozen features, in seconds. The datasets are files from `ifr embed`, or images.

ifr train --config=meta_features --config.datasets=train.npz --config.validation_datasets=val.npz --workdir=runs/feat

`meta.method` names another method than `feat`. The work folder then serves as a method's name.
"""

from ml_collections import ConfigDict

from ifr_jax.backbones.loading import DEFAULT_BACKBONE


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "meta"
    config.backbone = DEFAULT_BACKBONE
    config.num_steps = 300
    config.checkpoint_every = 50
    config.validation_protocol = "5way1shot"
    config.validation_episodes = 600
    config.meta = {
        "method": "feat",
        "train_backbone": False,
        "batch_size": 8,
        "shots": 1,
        "queries": 5,
        "weight_optimizer": "adam",
        "learning_rate": 3e-4,
        "hyperparameter_optimizer": "adam",
        "hyperparameter_rate": 0.02,
        "restart_steps": 300,
    }
    config.feat = config.anil = config.matching = {"rank": 256}
    config.protonet = {"rank": 256, "scale": 1 / 64}
    return config
