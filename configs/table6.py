"""Table 6 of the IFR paper: no normalisation.

ifr evaluate --config=table6 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table6
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {"no_norm": {"method": "ifr", "batch_norm": False}}
    config.methods = ("url", "ifr", *config.variants.keys())
    return config
