"""Episodic fine-tuning of the small self-supervised ViT through `ncc`, for a CPU.

ifr train --config=train_meta_small --config.data_dir=DATA --config.backbone=runs/unlabelled --workdir=runs/episodic
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "train_supervised_small"
    config.objective = "meta"
    config.backbone = "./runs/unlabelled"
    config.num_steps = 600
    config.checkpoint_every = 200
    config.meta = {"ways": 14, "shots": 3, "queries": 5, "learning_rate": 5e-3, "restart_steps": 600}
    return config
