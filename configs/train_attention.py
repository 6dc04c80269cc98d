"""Can IFR's attention earn its cost? Learns alpha, `init_scale` and the rate on the validation sets.

ifr train --config=train_attention --config.data_dir=DATA --workdir=runs/attention
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "meta"
    config.backbone = "timm/resnet18.a1_in1k"
    config.image_size = 96
    config.datasets = "omniglot_val,cifar100_val"
    config.num_steps = 80
    config.checkpoint_every = 20
    # At the published values, the gradients vanish; at an init_scale of 1, they can overflow.
    config.ifr = {"alpha": 0.5, "init_scale": 0.1, "attention": "dense"}
    config.meta = {
        "method": "ifr",
        "learn": "alpha,init_scale,learning_rate",
        "train_backbone": False,
        "queries": 5,
        "hyperparameter_optimizer": "adam",
        "hyperparameter_rate": 0.1,
        "restart_steps": 80,
    }
    return config
