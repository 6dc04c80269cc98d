"""Table 4 of the IFR paper: the reconstruction's weight.

ifr evaluate --config=table4 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table4
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {f"alpha_1e-{n}": {"method": "ifr", "alpha": float(f"1e-{n}")} for n in (2, 3, 5)}
    config.methods = ("ifr", *config.variants.keys())
    return config
