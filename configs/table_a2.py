"""Table A2 of FewTURE's supplement: the number of reweighting steps, on 5-way 5-shot miniImageNet.

ifr evaluate --config=table_a2 --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/table_a2
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "miniimagenet"
    config.runs = "5shot"
    config.variants = {f"steps_{n}": {"method": "fewture", "num_steps": n} for n in (0, 5, 10, 15, 20)}
    config.methods = tuple(config.variants.keys())
    return config
