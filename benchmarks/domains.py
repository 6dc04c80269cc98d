"""Eight domains for choosing Pyramid's constants, made from the training classes of CIFAR-100 and Omniglot alone."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

Classes = list[list[Image.Image]]

SHOTS = 20
_BILINEAR = Image.Resampling.BILINEAR


def domains(data: Path, num_classes: int) -> Iterator[tuple[str, Classes]]:
    """Yields each domain's name and images, given a folder with `cifar100_train/` and `omniglot_train/`."""
    rng = np.random.default_rng(0)
    photos, characters = sorted(data.glob("cifar100_train/*")), sorted(data.glob("omniglot_train/*/*"))

    def load(folders: list[Path]) -> Classes:
        return [[Image.open(path).convert("RGB") for path in sorted(folder.iterdir())[:SHOTS]] for folder in folders]

    def some(folders: list[Path]) -> Classes:
        return load([folders[i] for i in rng.choice(len(folders), num_classes, replace=False)])

    others = [image for images in load(photos) for image in images]

    def other() -> Image.Image:
        return others[rng.integers(len(others))]

    yield "photos", some(photos)
    yield "clutter", [[_amid(i, _texture(other(), rng), rng) for i in images] for images in some(photos)]
    yield "textures", [[_texture(i, rng) for i in images] for images in some(photos)]
    yield "characters", load(characters[-num_classes:])
    yield "bold", [[_bold(i, rng) for i in images] for images in some(characters)]
    yield "badges", [[_badge(images[j % 3], other(), rng) for j in range(SHOTS)] for images in some(characters)]
    yield "recoloured", [[_recoloured(i, rng) for i in images] for images in some(photos)]
    yield "tinted", [[_tinted(i, rng) for i in images] for images in some(characters)]


def _recoloured(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Turns the hue by any angle, so that colour says nothing of the class."""
    hue, *rest = photo.convert("HSV").split()
    turn = int(rng.integers(256))
    return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest]).convert("RGB")


def _tinted(character: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Writes the character in any dark ink on any pale paper."""
    ink, paper = (tuple(rng.integers(low, low + 70, 3).tolist()) for low in (30, 185))
    return ImageOps.colorize(character.convert("L"), ink, paper)


def _texture(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Tiles the photo's middle with its mirror images, at any angle."""
    extra = 20 * int(rng.integers(2, 7))
    tiled = np.pad(np.asarray(photo)[6:26, 6:26], ((0, extra), (0, extra), (0, 0)), "symmetric")
    return ImageOps.crop(Image.fromarray(tiled).rotate(rng.uniform(0, 360), _BILINEAR), round(0.15 * len(tiled)))


def _amid(photo: Image.Image, background: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Fades the photo into a background that says nothing of its class."""
    side, scene = int(rng.integers(52, 80)), background.resize((84, 84), _BILINEAR)
    mask = Image.radial_gradient("L").resize((side, side)).point(lambda r: min(255, max(0, 5 * (190 - r))))
    scene.paste(photo.resize((side, side), _BILINEAR), tuple(rng.integers(0, 85 - side, 2).tolist()), mask)
    return scene


def _bold(character: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Centres the character, white on black, with a thicker pen and few pixels."""
    ink = ImageOps.invert(character)
    ink = ImageOps.expand(ImageOps.pad(ink.crop(ink.getbbox()), (80, 80)), 16)
    return ink.filter(ImageFilter.MaxFilter(int(rng.choice([3, 5, 7])))).resize((28, 28), _BILINEAR)


def _badge(character: Image.Image, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Prints the character on a disc in front of a photo, at any brightness and sharpness."""
    side, resolution = int(rng.integers(44, 58)), int(rng.integers(12, 40))
    face = ImageOps.invert(_bold(character, rng)).resize((side, side), _BILINEAR).rotate(rng.normal(0, 6))
    disc, scene = Image.new("L", face.size), photo.resize((64, 64), _BILINEAR)
    ImageDraw.Draw(disc).ellipse((0, 0, side, side), 255)
    scene.paste(face, tuple(((64 - side) // 2 + rng.integers(-4, 5, 2)).tolist()), disc)
    small = scene.resize((resolution, resolution), _BILINEAR)
    return ImageEnhance.Brightness(small).enhance(np.exp(rng.uniform(-1.8, 0.5)))
