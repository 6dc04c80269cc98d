"""TFDS datasets, and their presets."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from ifr_jax.backbones.contract import wrap
from ifr_jax.data.images import decode
from ifr_jax.data.sources import open_dataset, records
from ifr_jax.data.sources.presets import IMAGENET_SPEC, PRESETS
from ifr_jax.data.sources.records import read_spec
from ifr_jax.features.embedder import Embedder
from ifr_jax.storage import files
from tests.records import Bucket, made_up_images, write_records, write_tfds
from tests.samples import encoded

FORMATS = ["array_record", "parquet", "tfrecord"]
IMAGES = made_up_images(12, 0)
PETS = [{"image": image, "label": index // 6 * 2} for index, image in enumerate(IMAGES)]


def contents(dataset):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(dataset.read, range(dataset.num_images)))


def as_jpeg(pixels):
    return encoded(Image.fromarray(pixels).convert("RGB"), "JPEG")


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    # Even where TensorFlow is installed, no test may download a dataset.
    monkeypatch.setattr("ifr_jax.data.sources.tfds.find_spec", lambda name: None)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tmp_path / "tfds"


def write_pets(data_dir, name="pets", examples=PETS, **options):
    return write_tfds(data_dir, name, {"test": examples, "validation": PETS[:2]}, ["cat", "rat", "dog"], **options)


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_format_is_read_by_name_by_path_and_from_a_bucket(data_dir, tmp_path, monkeypatch, file_format):
    folder = write_pets(data_dir, file_format=file_format)
    dataset = open_dataset("tfds:pets")
    images = contents(dataset)
    assert dataset.class_sizes == {"cat": 6, "dog": 6}
    assert (set(images[:6]), set(images[6:])) == (set(IMAGES[:6]), set(IMAGES[6:]))
    assert dataset.description == "12 images of 2 classes, read as test of TFDS dataset pets:1.0.0"
    assert contents(open_dataset(str(folder))) == images

    Bucket(data_dir, monkeypatch)
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket")
    for location in ("tfds:pets", "gs://bucket/pets/1.0.0"):
        assert contents(open_dataset(location, cache_dir=tmp_path / "cache")) == images


def test_the_order_of_records_does_not_matter(data_dir):
    write_pets(data_dir)
    write_pets(data_dir, "reversed", PETS[::-1])
    assert contents(open_dataset("tfds:pets")) == contents(open_dataset("tfds:reversed"))


def test_file_names_give_the_order_within_a_class(data_dir):
    examples = [example | {"file_name": f"{index:02}.jpg"} for index, example in enumerate(PETS)]
    write_tfds(data_dir, "named", {"test": examples}, 3, features={"file_name": tfds.features.Text()})
    dataset = open_dataset("tfds:named")
    assert (dataset.class_sizes, contents(dataset)) == ({"0": 6, "2": 6}, IMAGES)


def test_splits_versions_and_configs_can_be_chosen(data_dir):
    write_pets(data_dir, "pets/small", version="1.9.0")
    folder = write_pets(data_dir, "pets/small", PETS[:7], version="1.10.0")
    sizes = {
        "tfds:pets": 7,
        "tfds:pets/small:1.9.*": 12,
        "tfds:pets@validation": 2,
        f"{folder}@test+validation": 9,
    }
    assert {location: open_dataset(location).num_images for location in sizes} == sizes
    assert open_dataset("tfds:pets", "valid").num_images == 2


def test_the_index_is_kept_until_a_file_changes(data_dir, tmp_path, monkeypatch):
    write_pets(data_dir)
    assert open_dataset("tfds:pets", cache_dir=tmp_path / "cache").num_images == 12
    with monkeypatch.context() as patch:
        patch.delattr(records, "parse_example")
        assert open_dataset("tfds:pets", cache_dir=tmp_path / "cache").num_images == 12
    shutil.rmtree(data_dir)
    write_pets(data_dir, examples=PETS[:9])
    assert open_dataset("tfds:pets", cache_dir=tmp_path / "cache").num_images == 9


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_damaged_or_missing_shard_is_named(data_dir, file_format):
    (shard,) = write_pets(data_dir, file_format=file_format).glob("pets-test.*00001-of-00002")
    for size in (shard.stat().st_size // 3, 0):
        shard.write_bytes(shard.read_bytes()[:size])
        with pytest.raises(ValueError, match=rf"Cannot read .*{shard.name} \(.*prepare it anew"):
            open_dataset("tfds:pets")
    shard.unlink()
    with pytest.raises(ValueError, match=rf"{shard.name} \(it is missing"):
        open_dataset("tfds:pets")


def test_each_image_has_its_own_stamp_which_follows_its_shard(data_dir, monkeypatch):
    """The cache goes by these, and reads no image whose stamp it knows."""
    write_pets(data_dir)
    stamps = []
    for version in "ab":
        monkeypatch.setattr(files, "stamp", lambda path, version=version: path + version)
        stamps += map(open_dataset("tfds:pets").stamp, range(12))
    assert len(set(stamps)) == 24


def test_what_cannot_be_read_is_explained(data_dir):
    write_tfds(data_dir, "hidden", {"test": [{"image": IMAGES[0], "label": -1}] * 2, "extra": PETS}, 3)
    write_tfds(data_dir, "bare", {"test": [{"image": IMAGES[0]}] * 2}, None)
    (write_pets(data_dir, "broken") / "dataset_info.json").write_text("{")
    write_pets(data_dir, "dtd")
    for location, split, message in [
        ("tfds:hidden", "test", "no labelled images in test; end its name with @ .*extra"),
        ("tfds:hidden", "train", "has no train split"),
        ("tfds:hidden@extar", "test", "Did you mean 'extra'"),
        ("tfds:bare", "test", "has the features image; give a dataset with one ClassLabel"),
        ("tfds:broken", "test", "Cannot read .*dataset_info.json"),
        ("tfds:dtd", "test", "3 labels that are not the 47 .* @test"),
        ("tfds:mnist", "test", r"not prepared in .*tfds; .*ifr_jax\[tensorflow\]"),
        ("tfds:huggingface:mnist", "test", "is not a dataset's name"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_dataset(location, split)


def test_real_omniglot_gives_the_features_of_the_folder(real_data, data_dir, tmp_path):
    from ifr_jax.methods import Representation
    from tests.samples import OneLayer

    characters = sorted((real_data / "omniglot/Angelic").iterdir())[:2]
    for character in characters:
        shutil.copytree(character, tmp_path / "folder" / character.name)
    examples = [{"image": file.read_bytes(), "label": c.name} for c in characters for file in c.iterdir()]
    write_tfds(data_dir, "angelic", {"test": examples}, [character.name for character in characters])
    assert Image.open(io.BytesIO(examples[0]["image"])).mode == "1"
    embedder = Embedder(wrap(OneLayer()))

    def features(location):
        dataset = open_dataset(location)
        pixels = [embedder.preprocessing.resize(decode(image, "")) for image in contents(dataset)]
        assert np.max(pixels) == 1
        maps = [embedder([one], (Representation.MAPS,))[0].tobytes() for one in pixels]
        return dataset.class_sizes, set(maps[:20]), set(maps[20:])

    assert features("tfds:angelic") == features(str(tmp_path / "folder"))


def stock_label_names(name, specs):
    """Returns what TFDS calls the labels. It learns Omniglot's from the data, so those are rebuilt."""
    if name == "omniglot":
        splits = [read_spec(specs / "omniglot_dataset_spec.json", split) for split in ("train", "valid", "test")]
        names = [*sorted([*splits[0].class_sizes, *splits[1].class_sizes]), *splits[2].class_sizes]
        return [f"{name[: -len('-character01')]}_{int(name[-2:]) - 1}" for name in names]
    return tfds.builder_cls(name)().info.features["label"].names


@pytest.mark.parametrize("split", ["train", "valid", "test"])
@pytest.mark.parametrize("name", ["omniglot", "caltech_birds2011", "dtd", "quickdraw_bitmap", "oxford_flowers102"])
def test_a_preset_has_the_benchmarks_classes_in_its_order(real_specs, name, split):
    preset, names = PRESETS[name], stock_label_names(name, real_specs)
    spec = read_spec(real_specs / f"{preset.name}_dataset_spec.json", split)
    classes = preset.choose(names, split, None)
    expected = [label[:3] if name == "caltech_birds2011" else label for label in spec.class_sizes]
    assert (len(names), list(classes.labels), classes.groups) == (preset.num_labels, expected, spec.groups)


def test_the_omniglot_preset_inverts_and_keeps_alphabets(data_dir):
    names = [f"{'Tagalog' if k < 2 else 'Latin' if k < 964 else 'Keble'}_{k % 964}" for k in range(966)]
    names += [f"ULOG_{k}" for k in range(1623 - 966)]
    pixels = np.tri(16, dtype=bool)
    examples = [{"image": encoded(Image.fromarray(pixels)), "label": label} for label in (0, 1, 1, 964, 965)]
    write_tfds(data_dir, "omniglot", {"train": examples[:3], "test": examples[3:]}, names)
    valid = open_dataset("tfds:omniglot", "valid")
    assert (valid.class_sizes, valid.groups) == (
        {"Tagalog-character01": 1, "Tagalog-character02": 2},
        {"Tagalog": range(2)},
    )
    test = open_dataset("tfds:omniglot")
    assert (list(test.groups), test.read(1), test.meta_dataset) == (["Keble", "ULOG"], as_jpeg(~pixels), None)
    assert contents(open_dataset("tfds:omniglot@test")) == [examples[0]["image"]] * 2


def test_a_preset_joins_tfdss_splits_and_converts_only_what_is_not_an_rgb_jpeg(data_dir):
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8)
    images = {"train": IMAGES[0], "validation": encoded(Image.fromarray(grey)), "test": IMAGES[1]}
    splits = {s: [{"image": image, "label": k, "file_name": s} for k in range(47)] for s, image in images.items()}
    write_tfds(data_dir, "dtd", splits, 47, features={"file_name": tfds.features.Text()})
    assert contents(open_dataset("tfds:dtd")) == [IMAGES[1], IMAGES[0], as_jpeg(grey)] * 7


def test_the_mnist_preset_enlarges_the_test_images(data_dir):
    digit = Image.fromarray(np.tri(28, dtype=np.uint8) * 255)
    examples = [{"image": encoded(digit), "label": label} for label in range(10)]
    write_tfds(data_dir, "mnist", {"train": examples, "test": examples}, 10)
    dataset = open_dataset("tfds:mnist")
    assert dataset.class_sizes == {f"class_{label}": 1 for label in range(10)}
    assert dataset.read(0) == as_jpeg(np.asarray(digit.resize((84, 84), Image.Resampling.LANCZOS)))
    with pytest.raises(ValueError, match="mnist has no train classes"):
        open_dataset("tfds:mnist", "train")


def test_the_coco_preset_cuts_out_each_object(data_dir):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    # Labels 1 and 2, bicycle and car, are the benchmark's first test classes; 0, person, is not one.
    boxes = [(2, 20.25, 10, 30, 20), (0, 1, 1, 5, 5), (1, 0, 40, 90, 20), (2, 3, 3, 0.5, 0.5)]
    objects = [
        {"label": label, "bbox": tfds.features.BBox(y / 60, x / 90, (y + h) / 60, (x + w) / 90)}
        for label, x, y, w, h in boxes
    ]
    kinds = {"label": tfds.features.ClassLabel(names=[f"c{k}" for k in range(80)]), "bbox": tfds.features.BBoxFeature()}
    examples = [{"image": encoded(Image.fromarray(pixels)), "objects": own} for own in (objects, objects[1:2])]
    write_tfds(data_dir, "coco/2017", {"train": examples}, None, features={"objects": tfds.features.Sequence(kinds)})
    dataset = open_dataset("tfds:coco/2017")
    assert list(dataset.class_sizes.items())[:2] == [("c1", 1), ("c2", 2)]
    assert contents(dataset) == [as_jpeg(pixels[38:60, 0:90]), as_jpeg(pixels[8:33, 17:54]), as_jpeg(pixels[2:4, 2:4])]


def test_the_imagenet_preset_takes_its_graph_from_a_spec(data_dir, tmp_path):
    names = [f"n{label:08}" for label in range(1000)]
    folder = write_tfds(data_dir, "imagenet2012", {"train": PETS}, names)
    with pytest.raises(ValueError, match=f"copy {IMAGENET_SPEC} from"):
        open_dataset("tfds:imagenet2012")
    write_records(tmp_path, {names[2]: 1, names[1]: 1}, train={names[0]: 1}, kind="graph")
    (tmp_path / "dataset_spec.json").rename(folder / IMAGENET_SPEC)
    dataset = open_dataset("tfds:imagenet2012")
    assert (dataset.class_sizes, dataset.nodes) == ({names[1]: 0, names[2]: 6}, {"root of TEST": [0, 1]})
