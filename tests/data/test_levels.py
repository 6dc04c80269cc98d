"""Images of more than 8 bits keep their detail, and are read as their headers say."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.places import some_thumbnails
from ifr_jax.data.images import decode, from_array
from ifr_jax.data.levels import FLOAT, INTEGER, WHOLE_RANGE, Levels, levels_of, shared_levels, would_clip
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source, measure_levels
from tests.drawings import bar
from tests.samples import encoded

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
WIDE = RAMP.astype(np.uint16) * 257
KINDS = ["flat", "upright"] * 3


def tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def in_band(pixels, black, white, dtype=np.uint16):
    values = black + pixels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


NEGATIVE = tiff(65535 - WIDE, photometric="miniswhite")
TWELVE_BITS = tiff(in_band(RAMP, 0, 4095), bitspersample=12)
AS_THE_HEADER_SAYS = {
    "white is zero": (NEGATIVE, RAMP),
    "white is zero, big-endian": (tiff(65535 - WIDE, photometric="miniswhite", byteorder=">"), RAMP),
    "white is zero, 8 bits": (tiff(255 - RAMP, photometric="miniswhite"), RAMP),
    "12 bits": (TWELVE_BITS, RAMP),
    "10 bits": (tiff(in_band(RAMP, 0, 1023), bitspersample=10), RAMP),
    "float": (tiff(np.float32(RAMP / 255)), RAMP),
    "double": (tiff(RAMP / 255), RAMP),
    "float RGB": (tiff(np.float32(COLOUR / 255), photometric="rgb"), COLOUR),
    "planes": (tiff(np.moveaxis(COLOUR, 2, 0) * np.uint16(257), photometric="rgb", planarconfig="separate"), COLOUR),
    "compressed": (tiff(WIDE, compression="lzw"), RAMP),
    "turned": (tiff(np.rot90(WIDE), extratags=[(0x0112, "H", 1, 6)]), RAMP),
    "12-bit PGM": (b"P5 16 16 4095 " + in_band(RAMP, 0, 4095).astype(">u2").tobytes(), RAMP),
    "12-bit PPM": (b"P6 16 16 4095 " + in_band(COLOUR, 0, 4095).astype(">u2").tobytes(), COLOUR),
}


def assert_shows(image, expected):
    np.testing.assert_array_equal(image, np.broadcast_to(np.atleast_3d(expected), (16, 16, 3)))


@pytest.mark.parametrize("name", AS_THE_HEADER_SAYS)
def test_a_deep_file_is_read_as_its_header_says(name, caplog):
    data, expected = AS_THE_HEADER_SAYS[name]
    assert_shows(decode(data, name, [WHOLE_RANGE, Levels(FLOAT, 0, 1)]), expected)
    assert not caplog.messages


@pytest.mark.parametrize("write", [imagecodecs.png_encode, tiff])
@pytest.mark.parametrize("pixels", [RAMP, COLOUR], ids=["grey", "colour"])
def test_a_narrow_band_keeps_all_its_levels(write, pixels):
    data = bytes(write(in_band(pixels, 29000, 29255)))
    assert_shows(decode(data, "", [Levels(INTEGER, 29000, 29255)]), pixels)


@pytest.mark.parametrize("values", [RAMP.astype(int), WIDE.astype(int)], ids=["8 bits", "16 bits"])
def test_plain_integers_keep_their_detail_under_the_whole_range(values):
    assert_shows(decode(from_array(values, ""), "", [WHOLE_RANGE]), RAMP)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff(np.zeros((8, 8, 6), np.float32), photometric="minisblack", planarconfig="contig"), "6 values to a pixel"),
        (tiff(np.zeros((8, 8), np.complex64)), "its pixels are complex64"),
        (tiff(np.float32(COLOUR), photometric="rgb")[:-100], "truncated"),
    ],
    ids=range(3),
)
def test_a_tiff_that_is_no_picture_gets_a_true_message(data, message):
    with pytest.raises(InputError, match=message):
        decode(data, "")


def test_hot_pixels_and_a_dazzled_image_do_not_decide_the_levels():
    rng = np.random.default_rng(0)
    images = rng.integers(100, 4001, (20, 64, 64, 1)).astype(np.uint16)
    images[:, 0, :3] = 65535
    images[7] = 65535
    ((kind, black, white),) = shared_levels([levels_of(image) for image in images])
    assert (kind, black, white) == (INTEGER, pytest.approx(100, abs=5), pytest.approx(4000, abs=5))


@pytest.mark.parametrize(
    "blacks", [[1200] * 80 + [3200] * 4 + [5200] * 4, [5200, 1200] + [5200] * 500], ids=["bright", "one dark"]
)
def test_the_levels_cover_rare_images(blacks):
    images = [in_band(np.tile(RAMP, (1, 2)), black, black + 255)[..., None] for black in blacks]
    levels = measure_levels("", lambda number: Source("", lambda: images[number]), len(images))
    assert levels == (Levels(INTEGER, 1200, 5455),)


def test_levels_clip_only_images_of_their_kind_that_reach_well_beyond():
    measured = [(INTEGER, 990, 2010), (FLOAT, 0, 9000), (INTEGER, 1500, 3000), (INTEGER, 0, 1500)]
    clipped = [would_clip([Levels(INTEGER, 1000, 2000)], [Levels(*own)]) for own in measured]
    assert clipped == [False, False, True, True]


def test_values_that_are_not_finite_are_left_out():
    samples = np.float32(RAMP)
    samples[0, :2] = np.nan, np.inf
    assert levels_of(samples[..., None]) == (FLOAT, 3, 254)
    assert np.asarray(decode(tiff(samples), "", [Levels(FLOAT, 0, 255)]))[0, :3, 0].tolist() == [0, 255, 2]


@pytest.mark.parametrize(
    ("fill", "dtype"), [(0, np.uint16), (65535, np.uint16), (-9999, np.int16), (-3e38, np.float32)]
)
@pytest.mark.parametrize("border", [1, 20])
def test_a_fill_value_does_not_decide_the_levels(fill, dtype, border, caplog):
    samples = np.pad(in_band(np.tile(RAMP, (1, 2)), 30000, 30255, dtype), border, constant_values=fill)
    levels = levels_of(samples[..., None])
    assert levels[1:] == (30000, 30255)
    shown = np.asarray(decode(tiff(samples), "", [levels]))[..., 0]
    np.testing.assert_array_equal(shown, np.pad(np.tile(RAMP, (1, 2)), border, constant_values=255 * (fill > 0)))
    assert not caplog.messages


def test_a_12_bit_cameras_opaque_is_opaque():
    samples = in_band(np.dstack([COLOUR, np.full_like(RAMP, 255)]), 0, 4095)
    assert_shows(decode(samples, "", [Levels(INTEGER, 0, 4095)]), COLOUR)


def write_all(folder, write, images):
    folder.mkdir()
    for index, image in enumerate(images):
        (folder / f"{index}.img").write_bytes(write(image))
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [(0, 4095, np.uint16), (29000, 29255, np.uint16), (-1000, 400, np.int16), (-3, 40, np.float32)],
)
def test_any_band_gives_the_8_bit_probabilities_also_after_saving(black, white, dtype, vit, tmp_path, caplog):
    support = [bar(kind, seed) for seed, kind in enumerate(KINDS)]
    queries = [bar("flat", 9), bar("upright", 9) // 2 + 40]  # The second would change if it were stretched alone.
    expected = Classifier("ncc", vit).fit(support, KINDS).predict_proba(queries)

    def write(pixels):
        return tiff(in_band(pixels, black, white, dtype))

    with caplog.at_level("INFO", "ifr_jax"):
        Classifier("ncc", vit).fit(write_all(tmp_path / "support", write, support), KINDS).save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(
        loaded.predict_proba(write_all(tmp_path / "queries", write, queries)), expected, atol=1e-5
    )
    as_arrays = [in_band(query, black, white, dtype) for query in queries]
    wider = [array.astype(int if array.dtype.kind in "iu" else float) for array in as_arrays]
    np.testing.assert_allclose(loaded.predict_proba(as_arrays + wider), np.tile(expected, (2, 1)), atol=1e-5)
    assert all(f"{black} as black and {white} as white" in text for text in (caplog.text, str(loaded.report_)))


def test_classes_that_differ_only_in_brightness_stay_apart(vit):
    bands = [(1000, 1400), (2000, 2400)] * 3
    images = [in_band(bar("flat", seed // 2), *band) for seed, band in enumerate(bands)]
    fitted = Classifier("ncc", vit).fit(images[:4], ["cold", "hot"] * 2)
    assert fitted.predict(images[4:]).tolist() == ["cold", "hot"]


def test_the_cache_does_not_mix_two_mappings_of_one_file(vit, tmp_path):
    def write(pixels):
        return encoded(Image.fromarray(pixels))

    dim = [in_band(bar(kind, seed), 0, 2000) for seed, kind in enumerate(KINDS)]
    paths = write_all(tmp_path / "images", write, [*dim[:4], 2 * dim[4], 2 * dim[5]])
    alone, together = (Classifier("ncc", vit).fit(paths[:count], KINDS[:count]).model_ for count in (4, 6))
    assert [some_thumbnails(model, 6).max(axis=(1, 2, 3)).min() for model in (alone, together)] == [255, 128]


def test_a_query_outside_the_stored_levels_is_named(vit, caplog):
    fitted = Classifier("ncc", vit).fit([in_band(bar(kind), 0, 4095) for kind in KINDS[:2]], KINDS[:2])
    fitted.predict([in_band(bar("flat"), 0, 4095), in_band(bar("flat"), 0, 65535), in_band(bar("flat"), 0, 200)])
    assert sorted(message.split(" has ")[0] for message in caplog.messages) == ["Image number 1", "Image number 2"]


def test_a_classifier_of_8_bit_images_stretches_a_deep_query_and_says_so(classifier, caplog):
    found = classifier.predict_proba([in_band(bar("flat"), 240, 4080)])
    np.testing.assert_allclose(found, classifier.predict_proba([bar("flat")]), atol=1e-6)
    assert "from 240 to 4080, and is stretched" in caplog.text
