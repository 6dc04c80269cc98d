"""Every key, at its default. Other configs are laid over this one.

ifr evaluate --config=default --config.datasets=FOLDER --workdir=results/mine
"""

from ml_collections import ConfigDict, config_dict

from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.datasets = ""
    config.data_dir = config_dict.placeholder(str)
    config.split = "test"
    config.methods = "ncc,url,ifr"
    config.backbone = DEFAULT_BACKBONE
    config.weights_dir = config_dict.placeholder(str)
    config.trained_on = ""
    config.image_size = config_dict.placeholder(int)
    config.preprocessing = {}
    config.pooling = config_dict.placeholder(str)  # "embedding" or "mean". A resumed run keeps its own.
    config.precision = "highest"
    config.head_precision = "highest"
    config.protocol = "standard"
    config.queries = "balanced"
    config.names = False
    config.num_episodes = 600
    config.seed = 0
    config.num_seeds = 1
    config.steps = ""
    config.keep_predictions = False
    config.batch_size = config_dict.placeholder(int)
    config.device_memory_gb = config_dict.placeholder(float)
    config.host_memory_gb = config_dict.placeholder(float)
    config.cache_dir = config_dict.placeholder(str)
    for name, method in METHODS.items():
        config[name] = settings_of(method())
    config.variants = {}
    config.per_dataset = {}
    config.grid = {}
    config.validation = ""
    config.sweep = {}
    config.runs = ""
    return config
