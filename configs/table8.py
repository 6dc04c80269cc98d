"""Table 8 of the IFR paper: each augmentation left out.

ifr evaluate --config=table8 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/table8
"""

from ml_collections import ConfigDict

from ifr_jax.methods import IFR

ALL = IFR().augmentations


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.variants = {
        f"no_{name}": {"method": "ifr", "augmentations": [kept for kept in ALL if kept != name]} for name in ALL
    }
    config.methods = ("ifr", *config.variants.keys())
    return config
