"""Training keeps the detail of images of more than 8 bits."""

import numpy as np
from PIL import Image

from ifr_jax.training import loop
from ifr_jax.training.checkpoints import Position, write_snapshot
from tests.training.test_steps import run_of

SIDE = 16
RAMP = np.arange(256, dtype=np.uint8).reshape(SIDE, SIDE).clip(1, 254)
RAMP[0, :2], RAMP[-1, -2:] = 0, 255  # One pixel at each end would be taken for a dead or a hot one.
TWELVE_BITS = RAMP.astype(np.uint16) * 16


def write(folder, pixels, suffix=".png"):
    for name in "uv":
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(4):
            Image.fromarray(pixels).save(folder / name / f"{number}{suffix}")
    return str(folder)


def start(folder, *datasets):
    keys = {"objective": "meta", "meta__ways": 2, "meta__shots": 1, "meta__queries": 1}
    return loop._start(run_of(datasets=",".join(datasets), **keys), folder)


def grey_levels(start, number):
    return start.stepper._corpus.pixels(number)[..., 0]


def test_each_dataset_has_its_own_black_and_white(tmp_path, caplog):
    datasets = [
        write(tmp_path / "camera", TWELVE_BITS),
        write(tmp_path / "band", 30_000 + RAMP.astype(np.uint16)),
        write(tmp_path / "floats", RAMP.astype(np.float32) - 40, ".tif"),
        write(tmp_path / "bytes", RAMP // 4),
    ]
    begun = start(tmp_path / "run", *datasets)
    np.testing.assert_array_equal([grey_levels(begun, 8 * n) for n in range(4)], [RAMP, RAMP, RAMP, RAMP // 4])
    assert "loses detail" not in caplog.text


def test_a_large_jpeg_is_decoded_whole(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500), np.uint8)
    begun = start(tmp_path / "run", write(tmp_path / "photos", noise, ".jpg"))
    with Image.open(tmp_path / "photos/u/0.jpg") as image:
        expected = run_of().backbone.preprocessing.resize_compactly(image.convert("RGB"))
    np.testing.assert_array_equal(grey_levels(begun, 0), expected[..., 0])


def test_a_run_goes_on_with_the_levels_that_it_began_with(tmp_path):
    begun = start(tmp_path / "run", camera := write(tmp_path / "camera", TWELVE_BITS))
    write_snapshot(tmp_path / "run", begun.state, Position(1, 1), begun.experiment)
    Image.fromarray(TWELVE_BITS + 500).save(tmp_path / "camera/u/1.png")  # The run's identity does not read this one.

    resumed = start(tmp_path / "run", camera)
    assert resumed.position.step == 1
    np.testing.assert_array_equal(grey_levels(resumed, 0), RAMP)

    write_snapshot(tmp_path / "run", resumed.state, Position(2, 2), resumed.experiment)
    np.testing.assert_array_equal(grey_levels(start(tmp_path / "run", camera), 0), RAMP)
