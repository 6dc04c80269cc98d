"""Draws FewTURE's token weights; and the tinted panels, titles and captions that `explain` and reports share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from flax import nnx

from ifr_jax.backbones.loading import DEFAULT_BACKBONE, as_backbone
from ifr_jax.backbones.preprocessing import shown_input
from ifr_jax.core.method import check_hyperparameters
from ifr_jax.core.support import Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import DatasetSources, decoding_for
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import FewTURE
from ifr_jax.runtime.precision import full_precision
from ifr_jax.storage.files import Location
from ifr_jax.text import spelled_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANEL_INCHES = 2.0
TITLE_INCHES, KEY_INCHES = 0.4, 0.5

_MAX_TITLE_LENGTH, _MAX_CAPTION_LENGTH = 26, 30
_TITLE_SIZE, _CAPTION_SIZE = 9, 8  # Points.
_POSITIVE, _NEGATIVE = (1.0, 0.8, 0.0), (0.0, 0.2, 0.9)  # Yellow and blue.
_MAX_OPACITY = 0.65  # So that the image shows through the strongest tint.
_KEY_BOUNDS, _KEY_SHADES = (0.12, -0.09, 0.76, 0.06), 101  # The bounds are shares of the image.
_MAX_WAYS, _MAX_SHOTS = 20, 10
_TINT_POWER = 0.5  # A few tokens often dwarf the rest.


class Key(NamedTuple):
    """What a map's negative values mean, what it measures, and what its positive values mean."""

    negative: str
    quantity: str
    positive: str


def draw_token_weights(
    folder: Location,
    *,
    backbone: Location | nnx.Module = DEFAULT_BACKBONE,
    method: FewTURE | None = None,
    ways: int = 5,
    shots: int = 3,
    seed: int = 0,
) -> "Figure":
    """Fits FewTURE to a random support set, and shows which parts of each image it gave weight to.

    A column is a class. Each image appears as the backbone saw it, and again below that in grey, tinted
    yellow where the weights rose and blue where they fell. Each image has its own scale, which the key below it gives.

    Args:
        folder: Class folders, or any other dataset that `evaluate` takes.
        backbone: What `load_backbone` takes, or what it returned.
        method: A `FewTURE` with your own hyperparameters. By default, `FewTURE()`.
        ways: How many classes to draw, from 2 to 20. A dataset with fewer gives all it has.
        shots: How many images of each class, from 1 to 10. A class with fewer gives all it has.
        seed: Decides which classes and images they are.

    Returns:
        A matplotlib figure that pyplot does not know of. Write it with its `savefig`.

    Examples:
        >>> import ifr_jax
        >>> figure = ifr_jax.draw_token_weights("photos", backbone="fast", ways=3, shots=2)
        >>> figure.savefig("weights.png")
    """
    check_integer("ways", ways, minimum=2, maximum=_MAX_WAYS)
    check_integer("shots", shots, minimum=1, maximum=_MAX_SHOTS)
    check_integer("seed", seed, minimum=0)
    method = FewTURE() if method is None else method
    if isinstance(method, type) or not hasattr(method, "token_weights"):
        raise InputError(f"Only FewTURE has token weights; give an instance of it as method, not {method!r}.")
    check_hyperparameters(method)

    dataset = open_dataset(locate(folder))
    classes = _choose(dataset, ways, shots, seed)
    if len(classes) < 2:
        raise InputError(f"{folder} has images of fewer than 2 classes, so nothing tells them apart; add a class.")
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in classes.values()])
    decoding = decoding_for(str(folder), dataset)
    chosen = [DatasetSources(dataset, decoding)(image) for images in classes.values() for image in images]
    embedder = Embedder(as_backbone(backbone))
    method = method.for_backbone(embedder.backbone)

    def read(cache: FeatureCache) -> tuple[Support, list[np.ndarray]]:
        store = FeatureStore("tokens", chosen.__getitem__, len(chosen), embedder, cache)
        numbers = np.arange(len(chosen))
        store.embed([Request(method.needs.representation, numbers)])
        shown = [shown_input(store.pixels(number)) for number in range(len(chosen))]
        return store.read_support(numbers, labels, method.needs), shown

    support, pixels = with_any_cache(embedder.fingerprint, read)
    with full_precision():
        weights = np.asarray(method.token_weights(method.fit(support)))
    if not np.isfinite(weights).all():
        raise InputError("The token weights are not finite; lower the learning rate, or raise the temperature.")
    return _figure(pixels, weights, labels, list(classes))


def _choose(dataset: Dataset, ways: int, shots: int, seed: int) -> dict[str, list[int]]:
    """Returns the numbers of the chosen images, by class."""
    rng, names = np.random.default_rng(seed), list(dataset.class_sizes)
    sizes = np.array(list(dataset.class_sizes.values()))
    starts, classes = np.cumsum(sizes) - sizes, np.sort(rng.permutation(np.flatnonzero(sizes))[:ways])
    return {names[k]: np.sort(starts[k] + rng.permutation(sizes[k])[:shots]).tolist() for k in classes}


def _figure(pixels: Sequence[np.ndarray], weights: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> "Figure":
    from matplotlib.figure import Figure

    rows, columns = 2 * np.bincount(labels).max(), len(names)
    height = TITLE_INCHES + rows * (PANEL_INCHES + KEY_INCHES / 2)
    figure = Figure(figsize=(PANEL_INCHES * columns, height), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    for label, name in enumerate(names):
        for shot, image in enumerate(np.flatnonzero(labels == label).tolist()):
            plain, overlaid = (figure.add_subplot(grid[2 * shot + below, label]) for below in (0, 1))
            plain.imshow(pixels[image])
            overlay(overlaid, pixels[image], weights[image], Key("fell", "weight", "rose"), _TINT_POWER)
            plain.set_axis_off()
            overlaid.set_axis_off()
            if shot == 0:
                title(plain, name)
    return figure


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
    """Writes lines above an image, as plain text."""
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
