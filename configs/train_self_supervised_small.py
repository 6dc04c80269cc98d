"""A small ViT on Omniglot without its labels, for a CPU.

ifr train --config=train_self_supervised_small --config.data_dir=DATA --workdir=runs/unlabelled
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "train_supervised_small"
    config.objective = "self_supervised"
    config.architecture = "vit"
    # With 16 patches of 8 px, their mean stays a bag of strokes, and gains under 10 points.
    config.vit = {"width": 96, "depth": 3, "num_heads": 3, "mlp_width": 192, "patch_size": 16, "grid_size": 2}
    config.num_steps = 1_000
    config.self_supervised = {
        "batch_size": 64,
        "learning_rate": 4e-3,
        "warmup": 0.05,
        "final_weight_decay": 0.1,
        "momentum": 0.98,
        "num_outputs": 256,
        "hidden_width": 128,
        "num_local": 0,
        "local_size": 16,
        "local_area": 0.4,
        "global_area": 0.5,
        "photographic": False,
    }
    return config
