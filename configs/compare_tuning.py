"""The methods that tune the backbone, beside frozen ones, on episodes so small that a processor core takes an hour.

ifr evaluate --config=compare_tuning --config.datasets=FOLDER,FOLDER --workdir=results/tuning

With an accelerator, raise num_episodes and image_size.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "4way3shot"
    config.num_episodes = 4
    config.image_size = 84
    config.variants = {
        "finetune_norms": {"method": "finetune", "tuned": "norms", "learning_rate": 1e-3},
        "finetune_lora": {"method": "finetune", "tuned": "lora", "learning_rate": 1e-3},
    }
    config.sweep = {
        "resnet": {"backbone": "fast", "methods": "ncc,url,pyramid,tsa,copa_tsa,finetune,finetune_norms"},
        "vit": {"backbone": "accurate", "methods": "ncc,url,pyramid,dipa,finetune_lora"},
    }
    return config
