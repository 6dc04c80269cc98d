"""Pictures of the weights that FewTURE learns for the tokens of a support set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from ifr_jax.backbones.backbone import Backbone
from ifr_jax.backbones.loading import DEFAULT_BACKBONE, as_backbone
from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.core.method import check_hyperparameters
from ifr_jax.core.representations import Representation
from ifr_jax.core.support import Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import decode
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.execution import PRECISION, chunks
from ifr_jax.methods import FewTURE
from ifr_jax.pictures.panels import PANEL_INCHES, overlay, title
from ifr_jax.storage.paths import Location

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_WAYS, _MAX_SHOTS = 20, 10


def draw_token_weights(
    folder: Location,
    *,
    backbone: Location | Backbone = DEFAULT_BACKBONE,
    method: FewTURE | None = None,
    ways: int = 5,
    shots: int = 3,
    seed: int = 0,
) -> "Figure":
    """Fits FewTURE to a random support set, and shows which parts of each image it gave weight to.

    A column is a class. Each image appears as the backbone saw it, and again below that in grey, tinted
    yellow where the weights rose and blue where they fell.

    Args:
        folder: Class folders, or any other dataset that `evaluate` takes.
        backbone: What `load_backbone` takes, or what it returned.
        method: By default, `FewTURE()`.
        ways, shots: The most classes, and the most images of each. A dataset with fewer gives all it has.
        seed: Decides which they are.

    Returns:
        A matplotlib figure that pyplot does not know of. Write it with its `savefig`.
    """
    check_integer("ways", ways, minimum=2, maximum=_MAX_WAYS)
    check_integer("shots", shots, minimum=1, maximum=_MAX_SHOTS)
    check_integer("seed", seed, minimum=0)
    method = FewTURE() if method is None else method
    if not isinstance(method, FewTURE):
        raise InputError(f"Only FewTURE has token weights; give an instance of it as method, not {method!r}.")
    check_hyperparameters(method)

    dataset = open_dataset(locate(folder))
    classes = _choose(dataset, ways, shots, seed)
    if len(classes) < 2:
        raise InputError(f"{folder} has images of fewer than 2 classes, so nothing tells them apart; add a class.")
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in classes.values()])
    backbone = as_backbone(backbone, None, None)
    embed, method = Embedder(backbone), method.for_backbone(backbone)
    resize = embed.preprocessing.resize
    pixels = [resize(decode(dataset.read(i), dataset.locate(i))) for images in classes.values() for i in images]
    batches = [embed(batch, (Representation.MAPS,))[0] for batch in chunks(pixels, embed.batch_size)]
    with jax.default_matmul_precision(PRECISION):
        weights = np.asarray(method.token_weights(method.fit(Support(np.concatenate(batches), labels, len(classes)))))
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
    figure = Figure(figsize=(PANEL_INCHES * columns, PANEL_INCHES * rows + 0.3), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    for label, name in enumerate(names):
        for shot, image in enumerate(np.flatnonzero(labels == label).tolist()):
            plain, overlaid = (figure.add_subplot(grid[2 * shot + below, label]) for below in (0, 1))
            plain.imshow(pixels[image])
            overlay(overlaid, pixels[image], weights[image], percentile=95)  # A few tokens often dwarf the rest.
            plain.set_axis_off()
            overlaid.set_axis_off()
            if shot == 0:
                title(plain, name)
    return figure
