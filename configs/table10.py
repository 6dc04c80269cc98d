"""Table 10 of the IFR paper: no attention.

ifr evaluate --config=table10 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table10
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {
        f"no_attention_{how}": {"method": "ifr", "attention": "none", "fusion": how}
        for how in ("sum", "average", "max")
    }
    config.methods = ("ifr", *config.variants.keys())
    return config
