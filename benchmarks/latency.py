"""How long one image takes: in a warm process against an image in bulk, and as a command against its imports."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.prediction import write_photos
from benchmarks.timing import medians
from ifr_jax import Classifier

_NUM_IMAGES, _REPEATS = 48, 5


def measure(backbone: str, photos: Path, model: Path) -> str:
    """Returns a row of the table."""
    paths = sorted(photos.glob("*/*"))
    classifier = Classifier(backbone=backbone).fit(photos)
    classifier.save(model)

    def run(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    works = (
        lambda: [classifier.predict([path]) for path in paths].clear(),
        lambda: classifier.predict(paths).tolist(),
        lambda: run("-m", "ifr_jax", "predict", model, paths[0]),
        lambda: run("-c", "import jax, flax.nnx, orbax.checkpoint"),
    )
    medians(*works, repeats=1)  # Compiles.
    alone, in_bulk, command, imports = medians(*works, repeats=_REPEATS)
    warm = f"{1000 * alone / len(paths):.0f} | {1000 * in_bulk / len(paths):.0f} | {alone / in_bulk:.2f}"
    return f"| `{backbone}` | {warm} | {command:.1f} | {imports:.1f} | {command / imports:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=["fast", "accurate", "best"])
    backbones = parser.parse_args().backbones
    print("| Backbone | Alone (ms) | In bulk (ms) | Ratio | Command (s) | Imports (s) | Ratio |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(photos := Path(scratch, "photos"), _NUM_IMAGES)
        for backbone in backbones:
            print(measure(backbone, photos, Path(scratch, "model")), flush=True)


if __name__ == "__main__":
    main()
