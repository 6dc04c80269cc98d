"""`ifr embed` and `ifr_jax.embed`."""

import shutil

import numpy as np
import pytest
from PIL import Image

from ifr_jax import embed, embedding, evaluate
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from tests.drawings import bar
from tests.records import write_records
from tests.samples import write_classes

ODD_NAMES = ("10", "9", "007", "Zebra", "e\N{COMBINING ACUTE ACCENT}clair", "ez", "猫")


@pytest.fixture(scope="module")
def weights(vit, tmp_path_factory):
    write_converted(vit, folder := tmp_path_factory.mktemp("weights") / "vit")
    return folder


@pytest.fixture
def command(weights, tmp_path):
    def command(source, *flags, output=tmp_path / "out.npz"):
        return main(["embed", str(source), f"--output={output}", f"--backbone={weights}", *flags])

    return command


def direct(backbone, paths):
    pixels = np.stack([backbone.preprocessing.resize(Image.open(path).convert("RGB")) for path in paths])
    return backbone.outputs(backbone.preprocessing.normalise(pixels)).pooled


def outcomes(source, **options):
    return [row[2:7] for row in evaluate(source, "ncc", num_episodes=12, **options).episodes]


def test_the_file_has_each_images_vector_path_and_label(command, shapes, vit, tmp_path, monkeypatch, embedded):
    monkeypatch.setattr(embedding, "_ROWS_AT_ONCE", 5)
    assert command(shapes) == 0
    paths = sorted(shapes.glob("*/*.png"))
    with np.load(tmp_path / "out.npz") as file:
        assert file["paths"].tolist() == [path.relative_to(shapes).as_posix() for path in paths]
        assert file["labels"].tolist() == [path.parent.name for path in paths]
        assert file["features"].dtype == np.float32
        np.testing.assert_allclose(file["features"], direct(vit, paths), atol=1e-5)
        returned = embed(shapes, vit)
        assert returned.paths.tolist() == list(map(str, paths))
        for name in ("features", "labels"):
            np.testing.assert_array_equal(getattr(returned, name), file[name], strict=True)
    assert list(embedded.values()) == [1] * len(paths)


def flat(root):
    return write_classes(root, dict(zip(ODD_NAMES, range(4, 11), strict=True)))


def alphabets(root):
    return write_classes(root, {f"{a}/character{k}": 3 + k % 3 for a in ("greek", "latin") for k in range(8, 14)})


def splits(root):
    return write_classes(root, {f"{s}/{k}": size for s, size in [("test", 4), ("val", 5)] for k in "abcde"})


def graph(root):
    leaves = [f"n{number}" for number in range(8)]
    inner = {"top": ["x", "y"], "x": leaves[:5], "y": leaves[2:]}
    return write_records(root, dict.fromkeys(leaves, 4), kind="graph", graph=inner)


def listed(root):
    paths = np.random.default_rng(0).permutation(sorted(flat(root).glob("*/*.png")))
    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in paths]
    (root / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    return root / "list.csv"


@pytest.mark.parametrize(
    ("write", "split"),
    [
        (flat, "test"),
        (alphabets, "test"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(splits, "valid"), (graph, "test"), (listed, "test")]
        ),
    ],
)
def test_the_file_gives_the_accuracies_of_the_images(write, split, command, vit, tmp_path):
    source, output = write(tmp_path / "images"), tmp_path / "any, name@1.NPZ"
    assert command(source, f"--split={split}", output=output) == 0
    expected = outcomes(source, backbone=vit, split=split, cache_dir=tmp_path / "another cache")
    assert len({accuracy for *_, accuracy in expected}) > 2
    assert outcomes(output, split=split) == expected


@pytest.mark.slow
def test_only_the_settings_that_made_the_file_may_be_repeated(command, shapes, weights, tmp_path):
    command(shapes, "--pooling=mean", "--image-size=32")
    file, flags = tmp_path / "out.npz", {"backbone": weights, "pooling": "mean", "image_size": 32}
    assert outcomes(file, **flags) == outcomes(shapes, **flags)
    with pytest.raises(ValueError, match="embedded with pooling=mean, so pooling cannot apply"):
        outcomes(file, pooling="embedding")
    with pytest.raises(ValueError, match="embedded with split=test"):
        outcomes(file, split="valid")


def test_groups_are_not_laid_over_other_classes(command, tmp_path):
    command(alphabets(tmp_path / "images"))
    with np.load(tmp_path / "out.npz") as file:
        np.savez(tmp_path / "cut.npz", **{name: array[5:] if array.ndim else array for name, array in file.items()})
    with pytest.raises(ValueError, match="other classes"):
        outcomes(tmp_path / "cut.npz")


def test_images_without_labels(command, shapes, vit, tmp_path):
    assert command(shapes / "class1") == 0
    with np.load(tmp_path / "out.npz") as file:
        assert "labels" not in file and file["features"].shape == (6, 16)
    assert command(shapes, "--no-labels") == 0
    with np.load(tmp_path / "out.npz") as file:
        assert "labels" not in file and len(file["paths"]) == 36

    shutil.copytree(shapes / "class2", tmp_path / "contest/test")
    shutil.copytree(shapes, tmp_path / "contest/train")
    assert embed(tmp_path / "contest", vit).paths.tolist() == [f"{tmp_path}/contest/test/{n}.png" for n in range(6)]


def test_paths_pil_images_and_arrays_agree(vit, tmp_path):
    Image.fromarray(bar("flat")).save(path := tmp_path / "flat.png")
    features, paths, labels = embed([bar("upright"), path, Image.open(path), bar("flat")], vit)
    assert paths.tolist() == ["number 0", str(path), "number 2", "number 3"] and labels is None
    np.testing.assert_allclose(features[1:], np.repeat(embed(path, vit).features, 3, axis=0), atol=1e-6)
    assert not np.allclose(features[0], features[1])
    with pytest.raises(ValueError, match="no images"):
        embed([], vit)


@pytest.mark.parametrize("folder", ["", "a"])
def test_deep_images_are_read_by_their_levels(folder, vit, tmp_path):
    for name, kind in {"a": "flat", "b": "upright"}.items():
        (tmp_path / "scans" / name).mkdir(parents=True)
        Image.fromarray(bar(kind).astype(np.uint16) // 255 * 4095).save(tmp_path / "scans" / name / "0.png")
    expected = embed([bar("flat")], vit).features[0]
    np.testing.assert_allclose(embed(tmp_path / "scans" / folder, vit).features[0], expected, atol=1e-4)


def test_an_unreadable_image_is_named_and_the_old_file_stays(command, shapes, tmp_path, capsys):
    command(shapes)
    before = (tmp_path / "out.npz").read_bytes()
    (shapes / "class3/2.png").write_bytes(b"not an image")
    assert command(shapes) == 2
    assert "class3/2.png" in capsys.readouterr().err
    assert (tmp_path / "out.npz").read_bytes() == before


@pytest.mark.parametrize("name", ["mine.npz", "text.npz", "folder.npz", "text.npz/below.npz", "out.csv"])
def test_a_bad_output_is_refused_before_embedding(name, command, shapes, tmp_path, embedded, capsys):
    np.savez(tmp_path / "mine.npz", features=np.ones((2, 2)), paths=["a", "b"], labels=[0, 1])
    (tmp_path / "text.npz").write_text("notes")
    (tmp_path / "folder.npz").mkdir()
    assert command(shapes, output=tmp_path / name) == 2
    assert name in capsys.readouterr().err and not embedded
    assert (tmp_path / "text.npz").read_text() == "notes" and np.load(tmp_path / "mine.npz")["features"].shape == (2, 2)
