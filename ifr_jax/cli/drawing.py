"""`ifr explain` and `ifr tokens`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import ifr_jax
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.errors import InputError
from ifr_jax.runtime.caches import cache_programs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def explain(arguments: Namespace) -> None:
    if arguments.output.exists() and Path(arguments.image).exists() and arguments.output.samefile(arguments.image):
        raise InputError(f"{arguments.output} is the image itself; choose another --output.")
    cache_programs()
    first, *others = map(ifr_jax.Classifier.load, [arguments.model, *arguments.compare])
    _write(first.explain(arguments.image, *others, label=arguments.label), arguments.output)


def tokens(arguments: Namespace) -> None:
    cache_programs()
    name = DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone
    backbone = ifr_jax.load_backbone(name, image_size=arguments.image_size)
    choice = {"ways": arguments.ways, "shots": arguments.shots, "seed": arguments.seed}
    _write(ifr_jax.draw_token_weights(arguments.folder, backbone=backbone, **choice), arguments.output)


def _write(figure: "Figure", output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise InputError(f"Cannot write {output} ({error.strerror}); choose another --output.") from error
    print(f"Wrote {output}.")
