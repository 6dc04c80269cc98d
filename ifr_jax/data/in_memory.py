"""Images that a user holds in memory: arrays and PIL images."""

import threading
from typing import Any

import numpy as np
from PIL import Image

from ifr_jax.data.images import Pixels, as_image, check_size, explain_failure, in_rgb, upright
from ifr_jax.data.levels import WHITE, Numbers
from ifr_jax.data.samples import grey_samples, is_deep_grey
from ifr_jax.errors import InputError

_READ_BETTER = ("JPEG", "PNG", "PPM", "TIFF")  # From their bytes than by Pillow alone.

# A user's image may be listed twice, and Pillow's lazy loading is not safe in threads.
_LOADING_LOCK = threading.Lock()


def from_pil(image: Image.Image, location: str) -> bytes | Pixels | Numbers:
    """Returns a copy of its pixels, upright; or its file's bytes, if it is as `Image.open` left it."""
    if image.mode in ("I", "F") and image.format is None:  # Made from an array, so no file says what white is.
        return from_array(image, location)
    with explain_failure(location), _LOADING_LOCK:
        check_size(image)
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise ValueError("its file was closed before it was loaded")
        if (file := _untouched_file(image)) is not None:
            file.seek(0)
            return file.read()
        image.load()
        return upright(grey_samples(image) if is_deep_grey(image) else in_rgb(image.copy()), image)


def from_array(array: Any, location: str) -> Pixels | Numbers:
    """Returns a copy of pixels [H, W] or [H, W, channels]."""
    pixels = np.array(np.asarray(array))
    has_shape = pixels.ndim >= 2 and pixels.size and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if not (has_shape and pixels.dtype.kind in "buif"):
        raise InputError(
            f"Image {location} has shape {pixels.shape} and type {pixels.dtype}; give a list of images, each a path, "
            "a PIL image, or numbers [H, W] or [H, W, channels] with 1, 3 or 4 channels."
        )
    pixels = np.atleast_3d(pixels)
    if pixels.dtype.newbyteorder("=") == np.uint16:
        return pixels
    if pixels.dtype not in (bool, np.uint8):
        return Numbers(pixels)
    with explain_failure(location):
        return as_image(pixels * np.uint8(WHITE) if pixels.dtype == bool else pixels)


def _untouched_file(image: Any) -> Any:
    is_unloaded = image.format in _READ_BETTER and image.tile and not image.decoderconfig
    return image.fp if is_unloaded and not getattr(image, "is_animated", False) else None
