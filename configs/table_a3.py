"""Table A3 of FewTURE's supplement: the aggregation and the similarity, on 5-way 5-shot miniImageNet.

ifr evaluate --config=table_a3 --config.data_dir=DATA --config.weights_dir=WEIGHTS --workdir=results/table_a3
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = "miniimagenet"
    config.runs = "5shot"
    config.variants = {
        "mean": {"method": "fewture", "aggregation": "mean"},
        "euclidean": {"method": "fewture", "similarity": "euclidean"},
        "dot": {"method": "fewture", "similarity": "dot", "temperature": 1.0},  # The table's is unscaled.
    }
    config.methods = ("fewture", *config.variants.keys())
    return config
