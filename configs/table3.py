"""Table 3 of the IFR paper: the number of augmented views.

ifr evaluate --config=table3 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table3
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {f"views_{n}": {"method": "ifr", "num_views": n} for n in (2, 3)}
    config.methods = ("ifr", *config.variants.keys())
    return config
