"""FewTURE as its authors run it, 5-way 1-shot and 5-shot, for any dataset and backbone.

ifr evaluate --config=fewture --config.datasets=FOLDER --config.backbone=facebook/dinov2-small --workdir=results/fewture
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.methods = "ncc,url,ifr,fewture_unweighted,fewture"
    config.fewture = {"mask_across_images": True, "default_temperature": 384**-0.5}
    config.variants = {"fewture_unweighted": {"method": "fewture", "num_steps": 0}}
    config.sweep = {f"{shots}shot": {"protocol": f"5way{shots}shot"} for shots in (1, 5)}
    return config
