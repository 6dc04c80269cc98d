"""Table 1 of the IFR paper: URL's backbone, trained on eight datasets.

ifr evaluate --config=table1 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table1
"""

from ml_collections import ConfigDict

SEEN = ("ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower")


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "meta_dataset"
    config.backbone = "url/weights/url/model_best.pth.tar"
    config.trained_on = SEEN
    config.num_seeds = 10
    config.per_dataset = {name: {"url": {"learning_rate": 0.1}} for name in SEEN}
    return config
