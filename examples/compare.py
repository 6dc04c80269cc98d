"""A config that imports the files beside it, and so can name what they register.

ifr evaluate --config=examples/compare.py --config.datasets=FOLDER --workdir=results/examples
"""

import conv_mixer  # noqa: F401
import peaks  # noqa: F401
import soft_k_means  # noqa: F401
import tune_biases  # noqa: F401
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.methods = "ncc,peaks,soft_k_means,tune_biases"
    config.peaks = {"peak_weight": 0.25}
    config.protocol = "5way1shot"
    config.image_size = 64
    config.num_episodes = 20
    return config
