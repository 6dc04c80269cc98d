"""Makes docs/readme.jpg and docs/explain.png from class folders of photographs: `python -m benchmarks.picture FOLDER`.

The manual's are of the `clothing` domain, whose photographs are CC0. The seed or the page alone chooses the images.
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import ifr_jax
from benchmarks.serving import chromium, server
from ifr_jax import Classifier

WAYS, SHOTS, NUM_LABELS = 5, 3, 44
DOCS = Path(__file__).parents[1] / "docs"

_PALETTE_SIZE = 256


def photograph_page(folder: str, path: Path) -> None:
    """Gives the images that `ifr serve` suggests the labels of their folders, and takes a picture of the page."""
    with (
        tempfile.TemporaryDirectory() as model,
        server(model, "--images", folder) as (client, _),
        chromium() as browser,
    ):
        for name in sorted({name.partition("/")[0] for _, name in client.state()["images"]}):
            client.post("/api/classes/add", name=name)
        tab = browser.new_page(viewport={"width": 1280, "height": 640})
        tab.set_default_timeout(0)
        tab.goto(client.address)
        for _ in range(NUM_LABELS):
            name = tab.get_attribute(".tile.current:not(.labelled)", "title").partition("/")[0]
            tab.get_by_title(f"Label as {name}", exact=True).click()
        tab.wait_for_selector("#activity.done")
        tab.mouse.move(0, 0)
        tab.wait_for_timeout(1000)  # For the last thumbnails.
        tab.screenshot(path=path, quality=80)


def save(figure: Figure, path: Path) -> None:
    """Writes a PNG with a dithered palette, to keep the file small."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    picture = Image.open(file).convert("RGB")
    palette = picture.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=3)
    picture.quantize(palette=palette).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    (episode,) = ifr_jax.episodes(flags.folder, f"{WAYS}way{SHOTS}shot", num_episodes=1, seed=flags.seed)
    names = np.array(episode.classes)
    default = Classifier().fit(episode.support, names[episode.support_labels])
    fast = Classifier(backbone="fast").fit(episode.support, names[episode.support_labels])
    photograph_page(flags.folder, DOCS / "readme.jpg")
    save(default.explain(episode.query[0], fast), DOCS / "explain.png")


if __name__ == "__main__":
    main()
