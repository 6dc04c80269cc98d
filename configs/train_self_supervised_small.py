"""A small ViT on Omniglot without its labels, for a CPU.

ifr train --config=train_self_supervised_small --config.data_dir=DATA --workdir=runs/unlabelled
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "train_supervised_small"
    config.objective = "self_supervised"
    config.architecture = "vit"
    config.vit = {"width": 64, "depth": 3, "num_heads": 2, "mlp_width": 128, "patch_size": 8, "grid_size": 4}
    config.num_steps = 4_000
    config.checkpoint_every = 1_000
    config.self_supervised = {
        "batch_size": 64,
        "learning_rate": 4e-3,
        "warmup": 0.05,
        "final_weight_decay": 0.1,
        "momentum": 0.98,
        "num_outputs": 512,
        "hidden_width": 256,
        "num_local": 2,
        "local_size": 24,
        "local_area": 0.4,
        "global_area": 0.6,
        "photographic": False,
    }
    return config
