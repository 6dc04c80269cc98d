"""Meta-Dataset's 13 datasets, with the IFR paper's rates, for any backbone.

ifr evaluate --config=meta_dataset --config.data_dir=RECORDS --workdir=results/meta_dataset
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.datasets = (
        "ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower,"
        "traffic_sign,mscoco,mnist,cifar10,cifar100"
    )
    config.methods = "url,ifr"
    config.per_dataset = {name: {"ifr": {"learning_rate": 1.0}} for name in ("traffic_sign", "mnist")}
    return config
