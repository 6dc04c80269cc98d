"""ProtoNet's Table 1 on Omniglot, with the network of `train_protonet`: 5 and 20 ways, at 1 and 5 shots.

ifr evaluate --config=reproduce_protonet --config.data_dir=DATA --config.backbone=runs/protonet --workdir=results/proto
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.datasets = "omniglot@preset=vinyals@rotations=4"
    config.methods = "protonet"
    config.backbone = "./runs/protonet"
    config.num_episodes = 1_000
    config.sweep = {name: {"protocol": name} for name in ("5way1shot", "5way5shot", "20way1shot", "20way5shot")}
    return config
