"""The untrained heads on all-way episodes, at 1 and 5 shots, with balanced, Dirichlet and half-absent queries.

ifr evaluate --config=compare --config.datasets=FOLDER,FOLDER --workdir=results/compare
ifr report results/compare --baseline simpleshot

`compare_tuning` has the methods that tune the backbone.
"""

from ml_collections import ConfigDict

from ifr_jax.core.outputs import IMAGES
from ifr_jax.methods.registry import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    untrained = {name: method() for name, method in METHODS.items() if not method().learned_fields}
    config.methods = ",".join(name for name, method in untrained.items() if method.needs.representation != IMAGES)
    config.num_episodes = 100
    config.sweep = {
        f"{queries}_{shots}shot": {"protocol": f"allway{shots}shot", "queries": queries}
        for shots in (1, 5)
        for queries in ("balanced", "dirichlet", "half")
    }
    return config
