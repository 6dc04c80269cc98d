import numpy as np
import pytest
from flax import nnx
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import ifr_jax
from ifr_jax.cli.main import main
from ifr_jax.methods import NCC, FewTURE
from ifr_jax.pictures import Key, overlay
from tests.samples import write_classes


class Colours(nnx.Module):
    """Each of 4 x 4 tokens is the colour of its patch."""

    def __init__(self, temperature=None):
        self.preprocessing = ifr_jax.Preprocessing(16, (0.5,) * 3, (0.5,) * 3, "bilinear")
        self.temperature = temperature

    def __call__(self, images):
        return images.reshape(-1, 4, 4, 4, 4, 3).mean(axis=(2, 4))


@pytest.fixture
def marked(tmp_path):
    """Two classes of two wide blue images, told apart by a mark in row 0, column 2 of 4 x 4."""
    for name, colour in {r"$\bad{$": (255, 0, 0), "green": (0, 255, 0)}.items():
        (folder := tmp_path / "marked" / name).mkdir(parents=True)
        pixels = np.full((32, 64, 3), (0, 0, 255), np.uint8)
        pixels[:8, 32:48] = colour
        for index in range(2):
            Image.fromarray(pixels).save(folder / f"{index}.png")
    return tmp_path / "marked"


def overlays(figure):
    return np.array([axes.images[1].get_array()[..., 3] for axes in figure.axes[1::2]])


def test_the_mark_that_tells_classes_apart_is_yellow(marked):
    figure = ifr_jax.draw_token_weights(marked, backbone=Colours())
    assert [axes.get_title() for axes in figure.axes[::4]] == [r"$\bad{$", "green"]
    seen = Colours().preprocessing.resize(Image.open(marked / "green/0.png"))
    np.testing.assert_array_equal(figure.axes[-2].images[0].get_array(), seen)
    np.testing.assert_array_equal(figure.axes[-1].images[0].get_array(), 0.2 + 0.5 * seen.mean(axis=2))

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    drawn = np.asarray(canvas.buffer_rgba())[::-1, :, :3]
    for row, column in np.ndindex(4, 4):
        x, y = figure.axes[-1].transAxes.transform(((column + 0.5) / 4, 1 - (row + 0.5) / 4)).astype(int)
        red, _, blue = drawn[y, x].tolist()
        assert (red - blue > 150) == ((row, column) == (0, 2))


def test_the_key_reaches_the_strongest_cell_and_the_image_shows_through():
    axes, values = Figure().add_subplot(), np.array([[-40.0, 10.0, *[0.1] * 98]])
    overlay(axes, np.zeros((1, 1, 3)), values, Key("fell", "weight", "rose"), power=0.5)
    (key,) = axes.child_axes
    assert [label.get_text() for label in key.get_xticklabels()] == ["\N{MINUS SIGN}40\nfell", "0\nweight", "+40\nrose"]
    tints, shades = (panel.images[1].get_array()[0] for panel in (axes, key))
    np.testing.assert_allclose(tints[:3, 3] / tints[0, 3], [1, 0.5, 0.05])
    np.testing.assert_allclose(tints[0], shades[0])
    assert tints[0, 3] < 0.7


def test_the_method_and_a_learned_temperature_are_used(marked):
    def draw(learned=None, **fields):
        return overlays(ifr_jax.draw_token_weights(marked, backbone=Colours(learned), method=FewTURE(**fields)))

    assert not draw(learning_rate=0.0).any()
    np.testing.assert_array_equal(draw(0.1), draw(temperature=0.1))
    assert np.abs(draw(0.1) - draw()).max() > 1e-3


def test_another_method_is_refused(marked):
    with pytest.raises(ValueError, match="Only FewTURE has token weights"):
        ifr_jax.draw_token_weights(marked, method=NCC())


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ifr_jax, "load_backbone", lambda name, image_size: Colours(), raising=False)
    write_classes(tmp_path / "photos", {"a": 1, "b": 5, "empty": 0, "c": 1})
    write_classes(tmp_path / "one", {"a": 3})
    return ["tokens", "--output=new/weights.png", "--shots=2"]


def test_the_command_draws_what_a_small_folder_has(command, capsys):
    assert main([*command, "photos"]) == 0
    assert capsys.readouterr().out == "Wrote new/weights.png.\n"
    assert Image.open("new/weights.png").size == (3 * 200, 40 + 2 * (2 * 200 + 50))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["one"], "fewer than 2 classes"),
        (["nowhere"], "does not exist"),
        (["photos", "--shots=0"], "shots must be a whole number from 1"),
        (["photos", "--output=weights.txt"], "must end in .png"),
        (["photos", "--output=one/a/0.png/weights.png"], "Cannot write one/a/0.png/weights.png"),
    ],
)
def test_a_mistake_gives_one_line(command, flags, message, capsys):
    assert main([*command, *flags]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
