"""FewTURE on CIFAR-FS, 5-way 1-shot and 5-shot, on its authors' pre-trained ViT-S.

ifr evaluate --config=cifar_fs --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/cifar_fs

The paper's figures follow meta fine-tuning, whose weights were not published. `train_meta` does that step.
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
    config.backbone = "cifar_fs/checkpoint1600.pth"
    return config
