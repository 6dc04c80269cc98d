"""One image of a figure, with a map laid over it, a title above it, or a key or a caption below it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ifr_jax.text import spelled_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PANEL_INCHES = 2.0
TITLE_INCHES, KEY_INCHES = 0.4, 0.5

_MAX_TITLE_LENGTH, _MAX_CAPTION_LENGTH = 26, 30
_TITLE_SIZE, _CAPTION_SIZE = 9, 8  # Points.
_POSITIVE, _NEGATIVE = (1.0, 0.8, 0.0), (0.0, 0.2, 0.9)  # Yellow and blue.
_MAX_OPACITY = 0.65  # So that the image shows through the strongest tint.
_KEY_BOUNDS, _KEY_SHADES = (0.12, -0.09, 0.76, 0.06), 101  # The bounds are shares of the image.


class Key(NamedTuple):
    """What a map's negative values mean, what it measures, and what its positive values mean."""

    negative: str
    quantity: str
    positive: str


def overlay(axes: "Axes", pixels: np.ndarray, values: np.ndarray, key: Key, power: float = 1) -> None:
    """Shows an image in grey, tinted by a map [H, W], above a key that ends at the map's largest size.

    The tint grows as a power of the size. One below 1 keeps small values visible beside large ones.
    """
    limit = float(np.abs(values).max())
    _tint(axes, pixels.mean(axis=2), values / (limit or 1), power)

    bar = axes.inset_axes(_KEY_BOUNDS)
    _tint(bar, np.full((1, 1), 0.5), np.linspace(-1, 1, _KEY_SHADES)[None], power)
    labels = [f"\N{MINUS SIGN}{limit:.3g}\n{key.negative}", f"0\n{key.quantity}", f"+{limit:.3g}\n{key.positive}"]
    bar.set_xticks([0, 0.5, 1], labels, fontsize=_CAPTION_SIZE)
    bar.tick_params(length=2, pad=1)
    bar.set(yticks=[], aspect="auto")


def _tint(axes: "Axes", brightness: np.ndarray, shares: np.ndarray, power: float) -> None:
    frame: dict[str, Any] = {"extent": (0, 1, 0, 1), "origin": "upper", "vmin": 0, "vmax": 1}
    axes.imshow(0.2 + 0.5 * brightness, cmap="gray", **frame)
    colours = np.where(shares[..., None] > 0, _POSITIVE, _NEGATIVE)
    axes.imshow(np.dstack([colours, _MAX_OPACITY * np.abs(shares) ** power]), interpolation="nearest", **frame)


def title(axes: "Axes", *lines: str) -> None:
    """Writes names as plain text."""
    shown = "\n".join(drawable(line, _MAX_TITLE_LENGTH) for line in lines)
    axes.set_title(shown, fontsize=_TITLE_SIZE, parse_math=False, usetex=False)


def caption(axes: "Axes", text: str) -> None:
    """Writes a name below the image, as plain text."""
    place: dict[str, Any] = {"transform": axes.transAxes, "horizontalalignment": "center", "verticalalignment": "top"}
    shown = drawable(text, _MAX_CAPTION_LENGTH)
    axes.text(0.5, -0.03, shown, fontsize=_CAPTION_SIZE, parse_math=False, usetex=False, **place)


def drawable(text: str, length: int | None = None) -> str:
    """Returns text with escapes for what the font lacks, shortened in the middle to a length."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = spelled_out(text, lambda character: font.get_char_index(ord(character)) != 0)
    return text if length is None or len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"
