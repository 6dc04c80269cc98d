"""FewTURE's 5-shot meta fine-tuning on miniImageNet, with its learned temperature.

ifr train --config=train_meta --config.data_dir=DATA --config.backbone=runs/pretrained --workdir=runs/meta
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.objective = "meta"
    config.backbone = "./runs/pretrained"
    config.datasets = config.validation_datasets = "miniimagenet_224"
    config.validation_protocol = "5way5shot"
    config.num_steps = 50_000
    config.checkpoint_every = 500
    config.meta = {"method": "fewture", "learn": "temperature"}
    config.fewture = {"constant_weights": True, "mask_across_images": True, "default_temperature": 384**-0.5}
    return config
