"""`ifr convert`."""

from argparse import Namespace

from ifr_jax.backbones.converted import write_converted
from ifr_jax.backbones.loading import load_backbone
from ifr_jax.storage.vacancy import reserving


def convert(arguments: Namespace) -> None:
    with reserving(arguments.output):
        backbone = load_backbone(arguments.checkpoint, image_size=arguments.image_size)
        write_converted(backbone, arguments.output)
    size = backbone.preprocessing.image_size
    learned = "" if backbone.temperature is None else f", with temperature {backbone.temperature:.4g}"
    print(f"Wrote {arguments.output}: {backbone.architecture}, for {size} px images{learned}.")
