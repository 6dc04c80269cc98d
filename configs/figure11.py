"""Figure 11 of the IFR paper: accuracy by adaptation step.

ifr evaluate --config=figure11 --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/figure11
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "table1"
    config.num_seeds = 1
    config.steps = (0, 1, 2, 5, 10, 20, 30, 40)
    return config
