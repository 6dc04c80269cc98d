"""Table 7 of the IFR paper: other ways to join a map and its reconstruction.

ifr evaluate --config=table7 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table7
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {f"fusion_{how}": {"method": "ifr", "fusion": how} for how in ("sum", "average", "max")}
    config.methods = ("ifr", *config.variants.keys())
    return config
