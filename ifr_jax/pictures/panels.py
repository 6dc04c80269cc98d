"""One image of a figure, with a map laid over it or a title above it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ifr_jax.text import spelled_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PANEL_INCHES = 2.0

_MAX_TITLE_LENGTH = 26
_POSITIVE, _NEGATIVE = (1.0, 0.8, 0.0), (0.0, 0.2, 0.9)  # Yellow and blue.


def overlay(axes: "Axes", pixels: np.ndarray, values: np.ndarray, percentile: float) -> None:
    """Shows an image in grey, tinted by the sign of a map [H, W]. The tint is full at a percentile of its sizes."""
    sizes = np.abs(values)
    opacity = 0.85 * np.minimum(sizes / (np.percentile(sizes, percentile) or sizes.max() or 1), 1)
    frame: dict[str, Any] = {"extent": (0, 1, 0, 1), "origin": "upper", "vmin": 0, "vmax": 1}
    axes.imshow(0.2 + 0.5 * pixels.mean(axis=2), cmap="gray", **frame)
    tint = np.dstack([np.where(values[..., None] > 0, _POSITIVE, _NEGATIVE), opacity])
    axes.imshow(tint, interpolation="nearest", **frame)


def title(axes: "Axes", *lines: str) -> None:
    """Writes names as plain text."""
    shown = "\n".join(drawable(line, _MAX_TITLE_LENGTH) for line in lines)
    axes.set_title(shown, fontsize=9, parse_math=False, usetex=False)


def drawable(text: str, length: int | None = None) -> str:
    """Returns text with escapes for what the font lacks, shortened in the middle to a length."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = spelled_out(text, lambda character: font.get_char_index(ord(character)) != 0)
    return text if length is None or len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"
