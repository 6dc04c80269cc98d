"""FewTURE's pre-training of ViT-S/16 on miniImageNet: 1,600 epochs of 38,400 images.

ifr train --config=train_self_supervised --config.data_dir=DATA --workdir=runs/pretrained
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "self_supervised"
    config.architecture = "vit"
    config.preprocessing = {"crop_fraction": 224 / 256}
    config.datasets = config.validation_datasets = "miniimagenet_224"
    config.validation_protocol = "5way5shot"
    config.num_steps = 120_000
    config.checkpoint_every = 3_750
    return config
