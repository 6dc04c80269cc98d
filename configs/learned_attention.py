"""IFR with what `train_attention` learned, against the published settings and the learned rate alone.

ifr evaluate --config=learned_attention --config.datasets=FOLDER --workdir=results/learned
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "5way5shot"
    config.image_size = 96
    config.num_episodes = 30
    config.methods = "ifr,ifr_rate,ifr_learned"
    rate = {"method": "ifr", "learning_rate": 1.6}
    config.variants = {
        "ifr_rate": rate,
        "ifr_learned": rate | {"alpha": 0.23, "init_scale": 0.047, "attention": "dense"},
    }
    return config
