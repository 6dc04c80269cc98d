"""Resizing, cropping and normalising."""

import numpy as np
import pytest
from PIL import Image

from ifr_jax.backbones.preprocessing import Preprocessing


def gradient(width, height):
    """Red grows to the right and green downwards."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([x, y, (x * y) % 256], axis=-1).astype(np.uint8))


def test_the_default_preprocessing_is_pillows_plain_resize():
    image = gradient(301, 173)
    expected = np.asarray(image.resize((168, 168), Image.Resampling.BILINEAR), np.float32) / 255
    np.testing.assert_array_equal(Preprocessing(168).resize(image), expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "aligned"])
@pytest.mark.parametrize(("size", "resized"), [(224, 256), (112, 128)])
def test_a_crop_is_the_centre_of_a_larger_square(interpolation, size, resized):
    image, margin = gradient(500, 375), (resized - size) // 2
    whole = Preprocessing(resized, interpolation=interpolation).resize(image)
    found = Preprocessing(size, interpolation=interpolation, crop_fraction=0.875).resize(image)
    np.testing.assert_array_equal(found, whole[margin:-margin, margin:-margin])


def test_a_long_thin_image_gives_its_middle():
    pixels = Preprocessing(keep_aspect_ratio=True).resize(gradient(1_000_000, 1))
    np.testing.assert_allclose(pixels[..., 0], 0.5, atol=0.01)


def test_preprocessing_made_from_lists_is_hashable():
    assert {Preprocessing(mean=[0, 0, 0], std=np.ones(3))} == {Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))}


@pytest.mark.parametrize(
    "fields",
    [{"crop_fraction": 256 / 224}, {"crop_fraction": 0}, {"std": (1, 0, 1)}, {"mean": 0.5}, {"std": (1, np.nan, 1)}],
)
def test_impossible_preprocessing_is_refused(fields):
    with pytest.raises(ValueError, match=r"crop_fraction must be|needs 3 means"):
        Preprocessing(**fields)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(7, 11), (105, 300), (1, 1)])
def test_aligned_resizing_matches_pytorch(shape):
    torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    tensor = torch.tensor(pixels / 255).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(tensor, (84, 84), mode="bilinear", align_corners=True)
    found = Preprocessing(84, interpolation="aligned").resize(Image.fromarray(pixels))
    np.testing.assert_allclose(found, expected[0].permute(1, 2, 0), atol=1e-6)


def test_bytes_are_normalised_as_their_fractions_are():
    pixels = np.arange(255, dtype=np.uint8).reshape(-1, 3)
    np.testing.assert_array_equal(
        Preprocessing().normalise(pixels), Preprocessing().normalise(pixels / np.float32(255))
    )
