"""Table 12 and Figure 8 of the IFR paper: a run for each of URL's eight single-domain backbones.

ifr evaluate --config=table12 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table12
"""

from ml_collections import ConfigDict

NETWORKS = {
    "ilsvrc_2012": "imagenet",
    "omniglot": "omniglot",
    "aircraft": "aircraft",
    "cu_birds": "birds",
    "dtd": "textures",
    "quickdraw": "quickdraw",
    "fungi": "fungi",
    "vgg_flower": "vgg_flower",
}


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "meta_dataset"
    config.num_seeds = 10
    config.sweep = {
        dataset: {
            "backbone": f"sdl/weights/{network}-net/model_best.pth.tar",
            "trained_on": dataset,
            "per_dataset": {dataset: {"url": {"learning_rate": 0.1}}},
        }
        for dataset, network in NETWORKS.items()
    }
    return config
