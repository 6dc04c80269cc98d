"""FewTURE on CIFAR-FS, 5-way 1-shot and 5-shot, each with its own meta fine-tuned checkpoint.

ifr evaluate --config=cifar_fs --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/cifar_fs

Its authors publish only pre-trained checkpoints. To run one of those, add --config.backbone=FILE.
"""

import dataclasses

from ml_collections import ConfigDict

from ifr_jax.backbones.families.timm import FEWTURE_CIFAR_FS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "fewture"
    config.datasets = "cifar_fs"
    config.methods = "fewture"
    config.preprocessing = dataclasses.asdict(FEWTURE_CIFAR_FS)
    config.sweep = {run: {"backbone": f"cifar_fs/{run}/meta_best.pth"} for run in ("1shot", "5shot")}
    return config
