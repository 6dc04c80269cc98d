"""Where the evidence lies, and what `explain` draws beside it."""

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.explaining import draw_explanation, evidence
from ifr_jax.classifier.inputs import sources
from ifr_jax.errors import InputError


@pytest.fixture(scope="module")
def model(vit, bars):
    return Classifier("ncc", vit).fit(bars).model_


@pytest.fixture
def image(bars):
    (source,) = sources([bars / "flat/2.png"])
    return source


def test_the_evidence_lies_on_what_tells_the_classes_apart(vit):
    def marked(left, seed):
        pixels = np.random.default_rng(seed).integers(230, 256, (32, 32), np.uint8)
        pixels[20:28, np.s_[4:12] if left else np.s_[20:28]] = 0
        return pixels

    model = Classifier(backbone=vit).fit([marked(k % 2, k) for k in range(6)], [0, 1] * 3).model_
    found = evidence(model, Image.fromarray(marked(True, 9)).convert("RGB"), label=1)
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert 20 <= row < 28 and 4 <= column < 12


@pytest.mark.slow
def test_a_neighbour_is_named_and_shown_if_its_file_is_known(model, image):
    elsewhere = model.replace(examples=tuple(own._replace(path=None, digest=b"") for own in model.examples))
    nearest = draw_explanation(image, [model, elsewhere], None).axes[2::6]
    assert [[text.get_text() for text in axes.texts] for axes in nearest] == [["flat/2.png"], ["not on this\nmachine"]]
    assert [len(axes.images) for axes in nearest] == [1, 0]

    evidence = draw_explanation(image, [elsewhere], None).axes[1]
    assert evidence.child_axes[0].get_xticklabels()[-1].get_text().endswith("\nfor")


@pytest.mark.slow
def test_one_class_is_refused(model, image):
    with pytest.raises(InputError, match="add a second class"):
        draw_explanation(image, [model, model.replace(labels=("flat",))], None)
