"""FewTURE on FC100, 5-way 1-shot and 5-shot, on its authors' pre-trained ViT-S.

ifr evaluate --config=fc100 --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/fc100

The paper's figures follow meta fine-tuning, whose weights were not published. `train_meta` does that step.
"""

import dataclasses

from ml_collections import ConfigDict

from ifr_jax.backbones.families.timm import FEWTURE


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "fewture"
    config.datasets = "FC100"
    config.methods = "fewture"
    config.preprocessing = dataclasses.asdict(FEWTURE)
    config.backbone = "fc100/checkpoint1600.pth"
    return config
