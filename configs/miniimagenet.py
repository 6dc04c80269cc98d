"""FewTURE on miniImageNet, 5-way 1-shot and 5-shot, each with its own meta fine-tuned checkpoint.

ifr evaluate --config=miniimagenet --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/miniimagenet

Its authors publish only pre-trained checkpoints. To run one of those, add --config.backbone=FILE.
"""

import dataclasses

from ml_collections import ConfigDict

from ifr_jax.backbones.families.timm import FEWTURE


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "fewture"
    config.datasets = "miniimagenet_224"
    config.methods = "fewture"
    config.preprocessing = dataclasses.asdict(FEWTURE)
    config.sweep = {run: {"backbone": f"miniimagenet/{run}/meta_best.pth"} for run in ("1shot", "5shot")}
    return config
