"""Table 2 of the IFR paper: a backbone trained on ImageNet's training classes alone.

ifr evaluate --config=table2 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table2
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "meta_dataset"
    config.backbone = "sdl/weights/imagenet-net/model_best.pth.tar"
    config.trained_on = "ilsvrc_2012"
    config.num_seeds = 10
    config.per_dataset = {"ilsvrc_2012": {"url": {"learning_rate": 0.1}}}
    return config
