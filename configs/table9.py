"""Table 9 of the IFR paper: no augmentation.

ifr evaluate --config=table9 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table9
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {"no_views": {"method": "ifr", "num_views": 0}}
    config.methods = ("ifr", *config.variants.keys())
    return config
