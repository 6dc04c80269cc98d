"""P>M>F's baseline on CIFAR-FS: nearest class means on a frozen DINO ViT-S/16, 5-way, at 1 and 5 shots.

ifr evaluate --config=reproduce_pmf --config.data_dir=DATA --workdir=results/pmf

`DATA/cifar100` holds the 20 test classes of CIFAR-FS. The authors' script saves them as JPEG at quality 75, and
`@jpeg=75` does the same to any that are not JPEG yet. Keep that option if you name another folder.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.datasets = "cifar100@jpeg=75"
    config.methods = "ncc"
    config.backbone = "timm/vit_small_patch16_224.dino"
    config.image_size = 224
    config.preprocessing = {
        "mean": tuple(level / 255 for level in (129.38, 124.11, 112.48)),
        "std": tuple(level / 255 for level in (68.21, 65.43, 70.46)),
        "interpolation": "bilinear",
        "crop_fraction": 1.0,
        "keep_aspect_ratio": False,
    }
    config.num_episodes = 2_000
    config.sweep = {f"{shots}shot": {"protocol": f"5way{shots}shot"} for shots in (1, 5)}
    return config
