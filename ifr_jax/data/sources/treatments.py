"""What Meta-Dataset's converters do to an image before they store it."""

import io
from collections.abc import Callable

from PIL import Image, ImageOps

from ifr_jax.data.images import open_image
from ifr_jax.data.metadata import without_orientation
from ifr_jax.data.sources.tfrecord import Example

_JPEG_QUALITY = 75
_IMAGE_SIZE = 84
_BOX_MARGIN = 0.1  # On each side, as a share of the box's length.

Change = Callable[[Image.Image, Example, int], Image.Image]
"""From an RGB image, the record that holds it and the number of an object in that record, to a new image."""


def convert_image(data: bytes, location: str, change: Change | None, example: Example, part: int) -> bytes:
    """Keeps an RGB JPEG that needs no change. Anything else becomes one, at Pillow's default quality."""
    with open_image(data, location) as image:
        if change is None and (image.format, image.mode) == ("JPEG", "RGB"):
            return without_orientation(data)
        rgb, encoded = image.convert("RGB"), io.BytesIO()
        (change(rgb, example, part) if change else rgb).save(encoded, "JPEG", quality=_JPEG_QUALITY)
        return without_orientation(encoded.getvalue())


def invert(image: Image.Image, *_: object) -> Image.Image:
    return ImageOps.invert(image)


def enlarge(image: Image.Image, *_: object) -> Image.Image:
    return image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.LANCZOS)


def crop_object(image: Image.Image, example: Example, part: int) -> Image.Image:
    """Cuts out one of COCO's boxes, enlarged by a fifth about its centre."""
    top, left, bottom, right = example["objects/bbox"].float_list.value[4 * part : 4 * part + 4]
    (x0, x1), (y0, y1) = _enlarge_span(left, right, image.width), _enlarge_span(top, bottom, image.height)
    return image.crop((x0, y0, x1, y1))


def _enlarge_span(low: float, high: float, side: int) -> tuple[int, int]:
    # TFDS keeps fractions of the side, in float32. COCO gave hundredths of a pixel, which rounding brings back.
    start, length = round(low * side, 2), round((high - low) * side, 2)
    start, length = start - _BOX_MARGIN * length, (1 + 2 * _BOX_MARGIN) * length
    return max(0, round(start - 0.5)), min(side, round(start + length - 0.5) + 1)
