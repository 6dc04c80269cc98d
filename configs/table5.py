"""Table 5 of the IFR paper: a random start.

ifr evaluate --config=table5 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table5
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {"xavier": {"method": "ifr", "init": "xavier"}}
    config.methods = ("ifr", *config.variants.keys())
    return config
