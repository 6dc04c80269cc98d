"""Writes the page that `--report` asks for."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from ifr_jax.classifier.findings import CAVEAT
from ifr_jax.classifier.fitting import held_out_outcomes
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.outcomes import Outcomes
from ifr_jax.classifier.page import render_page
from ifr_jax.cli.messages import say
from ifr_jax.errors import InputError
from ifr_jax.features.originals import Source
from ifr_jax.storage import files

_OUR_MARK, _MARK_WITHIN = b'<meta name="generator" content="ifr_jax">', 300
_SCORE_CAVEAT = "These figures hold for later images only as far as those are like these, and these were not fitted to."


def check_page(path: Path | None) -> None:
    """Refuses to replace anything but an earlier page."""
    if path is None or not path.exists():
        return
    if not (path.is_file() and _OUR_MARK in files.read(path, size=_MARK_WITHIN)):
        raise InputError(f"{path} exists and is not a page from --report; choose another.")


def write_fit_page(path: Path, model: Model) -> None:
    """Shows how the images that a model was just fitted to fared when they were held out."""
    held, outcomes = held_out_outcomes(model, with_familiarity=True)
    thumbnails = model.gallery.thumbnails

    def thumbnail(row: int) -> Image.Image | None:
        return None if thumbnails is None else Image.fromarray(thumbnails[held[row]])

    if len(held):
        _write(path, render_page(outcomes, "The labelled images, each held out", CAVEAT, thumbnail))
    else:
        say(f"no image could be held out, so there is nothing to show in {path}.")


def write_score_page(path: Path, model: Model, outcomes: Outcomes, images: Sequence[Source]) -> None:
    """Shows how other images fared."""

    def thumbnail(row: int) -> Image.Image | None:
        with contextlib.suppress(InputError):  # It may have gone since it was labelled.
            return images[row].decoded_by(model.decoding).load()
        return None

    _write(path, render_page(outcomes, "The classifier on other images", _SCORE_CAVEAT, thumbnail))


def _write(path: Path, page: str) -> None:
    check_page(path)
    with files.explaining_failure(path):
        files.write(path, page.encode())
    print(f"Wrote {path}.")
