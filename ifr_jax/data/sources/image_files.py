"""Tells image files from the others in a folder or a list."""

import os
import re

from ifr_jax.data.images import HEIF_START
from ifr_jax.storage import files

_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# Stricter than Pillow's own tests, which take any text that starts with "BM" or "P1" for an image.
_IMAGE_START = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif|" + HEIF_START
_RAW_EXTENSIONS = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")  # These start as TIFF does.
_START_LENGTH = 16
_NAME_END = re.compile(rf"""[^\s,;|"]({"|".join(map(re.escape, _EXTENSIONS))})\s*([,;\t|"]|$)""", re.IGNORECASE)


def has_image_extension(name: str) -> bool:
    """Tells whether the name promises an image."""
    return os.path.splitext(name)[1].lower() in _EXTENSIONS


def mentions_image(text: str) -> bool:
    """Tells whether a cell in some lines of a table ends as an image's name does, whatever the delimiter."""
    return any(map(_NAME_END.search, text.split("\n")))


def is_image_file(path: str) -> bool:
    """Tells whether a file is meant as an image: by its name, or else by its first bytes."""
    if has_image_extension(path):
        return True
    try:
        is_candidate = not path.lower().endswith(_RAW_EXTENSIONS) and files.is_file(path)
        return is_candidate and bool(re.match(_IMAGE_START, files.read(path, 0, _START_LENGTH), re.DOTALL))
    except OSError:
        return False
