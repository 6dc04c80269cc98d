"""Where features come from: images of more than 8 bits, and files of features and labels."""

import gzip
import json
import logging

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from ifr_jax import Support, evaluate
from ifr_jax.cli.main import main
from ifr_jax.core.outputs import Readout
from ifr_jax.data.levels import FULL_RANGE
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources.feature_files import open_feature_file
from ifr_jax.evaluation import features as evaluated
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.features import decoding
from ifr_jax.methods import NCC, Needs
from ifr_jax.methods.registry import METHODS
from ifr_jax.reporting.report import write_report
from ifr_jax.reporting.sections import list_settings, merge
from tests.records import Bucket

LABELS = np.tile([2, 10, 1, 7], 6)


_RNG = np.random.default_rng(0)


# Eighths below 16 are exact in every floating-point type.
MAPS = np.float32(_RNG.integers(-40, 40, (24, 2, 2, 8)) + _RNG.integers(0, 30, (11, 1, 1, 8))[LABELS]) / 8


VECTORS = MAPS[:, 0, 0]


SMALL = {"protocol": "3way2shot", "num_episodes": 4}


BAND = [{"kind": "integer", "black": 3000, "white": 3255}]


def accuracies(evaluation, method="ncc"):
    return [episode.accuracy for episode in evaluation.episodes if episode.method == method]


@pytest.fixture
def greys(tmp_path):
    """The same pictures in 8 bits, and in a band of 16 bits that is 256 values wide."""
    rng = np.random.default_rng(0)
    for label in "abcd":
        pattern = rng.integers(0, 128, (4, 4))
        for index in range(6):
            pixels = pattern + rng.integers(0, 128, (4, 4))
            pixels[0] = 0, 0, 255, 255
            for name, stored in (("shallow", pixels.astype(np.uint8)), ("deep", (3000 + pixels).astype(np.uint16))):
                (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
                Image.fromarray(stored).save(tmp_path / name / label / f"{index}.png")
    return tmp_path / "shallow", tmp_path / "deep"


def test_a_narrow_band_gives_the_results_of_its_pictures(run, greys, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ifr_jax")
    shallow, deep = (run(datasets=folder, workdir=tmp_path / "out" / folder.name) for folder in greys)
    assert accuracies(deep) == accuracies(shallow)
    assert deep.summary["datasets"]["deep"]["levels"] == BAND
    assert shallow.summary["datasets"]["shallow"]["levels"] == []
    assert "deep: reading 3000 as black and 3255 as white" in caplog.text
    (section,) = merge(read_runs(tmp_path / "out"))
    assert ("levels of deep", "kind=integer black=3000.0 white=3255.0") in list_settings(section)


def test_no_jpeg_is_drafted(run, greys, monkeypatch):
    decodings = set()

    def decode(content, name, levels, min_side, original=decoding.decode):
        decodings.add((levels, min_side))
        return original(content, name, levels, min_side)

    monkeypatch.setattr(decoding, "decode", decode)
    run(datasets=greys)
    assert len(decodings) == 2 and {min_side for _, min_side in decodings} == {None}


def test_a_run_resumes_with_its_stored_levels(run, greys, tmp_path, monkeypatch):
    first = run(datasets=greys[1], workdir=tmp_path / "out")
    monkeypatch.delattr(evaluated, "decoding_for")
    assert run(datasets=greys[1], workdir=tmp_path / "out") == first


def test_a_run_that_recorded_no_levels_keeps_the_full_range(run, greys, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(evaluated, "decoding_for", lambda name, dataset: FULL_RANGE)
        plain = run(datasets=greys[1], workdir=tmp_path / "out")
    (part,) = (tmp_path / "out/parts").iterdir()
    content = json.loads(gzip.decompress(part.read_bytes()))
    del content["results"][2:]
    part.write_bytes(gzip.compress(json.dumps(content).encode()))
    (tmp_path / "out/summary.json").unlink()
    assert run(datasets=greys[1], workdir=tmp_path / "out") == plain
    assert accuracies(run(datasets=greys[1])) != accuracies(plain)


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a file of features, for which no backbone may be loaded."""
    monkeypatch.delattr("ifr_jax.evaluation.evaluate.as_backbone")

    def save(name="given.npz", **arrays):
        np.savez(tmp_path / name, **{"features": VECTORS, "labels": LABELS} | arrays)
        return tmp_path / name

    return save


def contents(path):
    dataset = open_feature_file(str(path)).dataset
    return list(dataset.class_sizes.items()), b"".join(map(dataset.read, range(dataset.num_images)))


EXPECTED = [("2", 6), ("10", 6), ("1", 6), ("7", 6)], b"".join(VECTORS[first::4].tobytes() for first in range(4))


def by_hand(name, path, features):
    file, method = open_feature_file(str(path)), METHODS[name]()
    for episode in map(Sampler("given", file.dataset, Protocol.named("3way2shot"), 0), range(4)):
        support, query = file.rows[episode.support], file.rows[episode.query]
        state = method.fit(Support(features[support], episode.support_labels, 3))
        yield np.mean(LABELS[support[::2]][method.predict(state, features[query]).argmax(axis=1)] == LABELS[query])


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("ncc", VECTORS),
        ("ncc", MAPS),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("url", VECTORS), ("pyramid", VECTORS), ("pyramid", MAPS), ("fewture", MAPS)]
        ),
    ],
)
def test_a_method_scores_as_it_does_when_called(name, features, save):
    path = save(features=features)
    accuracies = [episode.accuracy for episode in evaluate(path, name, **SMALL).episodes]
    assert accuracies == pytest.approx(list(by_hand(name, path, features)))


@pytest.mark.parametrize(
    "arrays",
    [
        *({"features": VECTORS.astype(kind)} for kind in (np.float16, jnp.bfloat16, np.float64, ">f4")),
        {"features": np.asfortranarray(VECTORS), "paths": np.array([None])},
        *({"labels": LABELS.astype(kind)} for kind in (np.uint8, float, str, bytes)),
        {"labels": LABELS[:, None]},
    ],
)
def test_other_types_are_read_alike(arrays, save):
    assert contents(save(**arrays)) == EXPECTED


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
def test_safetensors_in_a_bucket(kind, tmp_path, monkeypatch):
    arrays = {"features": VECTORS.astype(kind, order="C"), "labels": LABELS}
    safetensors.numpy.save_file(arrays, tmp_path / "given.safetensors")
    Bucket(tmp_path, monkeypatch)
    assert contents("gs://bucket/given.safetensors") == EXPECTED


@pytest.mark.slow
def test_pytorch_files(tmp_path):
    torch = pytest.importorskip("torch")
    features, path = torch.tensor(VECTORS, dtype=torch.bfloat16, requires_grad=True), tmp_path / "given.pt"
    for labels in (torch.tensor(LABELS), list(map(str, LABELS))):
        torch.save({"features": features, "labels": labels, "source": tmp_path}, path)
        assert contents(path) == EXPECTED
    torch.save({"features": features, "labels": tmp_path}, path)
    with pytest.raises(ValueError, match="more than tensors and lists"):
        contents(path)


@pytest.mark.slow
def test_an_old_pytorch_reads_no_file(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save({"features": torch.tensor(VECTORS), "labels": torch.tensor(LABELS)}, path := tmp_path / "given.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
    assert contents(path) == EXPECTED
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("The file was read."))
    with pytest.raises(ValueError, match=r"needs PyTorch 2\.6 or later, not 2\.5\.1"):
        contents(path)


def with_value(value):
    return np.where(np.arange(24)[:, None] == 5, np.float64(value), VECTORS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": LABELS[1:]}, "24 rows of features and 23 labels"),
        ({"labels": np.eye(11)[LABELS]}, "argmax"),
        ({"labels": LABELS / 2}, "0.5 in row 2"),
        ({"labels": LABELS - 2}, "the label .-1. may mean none"),
        ({"labels": np.where(LABELS == 2, "Box", "box")}, "may be one class"),
        ({"labels": np.where(LABELS == 2, np.nan, LABELS)}, "nan in row 0"),
        ({"labels": LABELS.astype(object)}, "`labels` holds Python objects"),
        *(({"features": with_value(value)}, "in rows 5;") for value in (np.nan, -np.inf, 1e300, 1e30)),
        ({"features": np.ones((24, 8, 8, 3), np.uint8)}, "as images do"),
        ({"features": np.ones((24, 3, 8, 8))}, "as images do"),
        ({"features": np.ones((24, 64, 7, 5))}, "move the channels last"),
        ({"features": np.ones((24, 5, 8))}, "pool any tokens"),
        ({"features": np.ones((24, 0))}, r"shape \[24, 0\]"),
        ({"features": np.ones((24, 784), np.uint8)}, "not pixels"),
        ({"ifr_jax": np.ones(3)}, "not as `ifr embed` wrote it"),
        ({"ifr_jax": '{"format_version": 2}'}, "upgrade ifr_jax"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, save):
    with pytest.raises(ValueError, match=message):
        evaluate(save(**arrays), "ncc", **SMALL)


def test_bad_files_are_refused(save, tmp_path):
    np.savez(tmp_path / "other.npz", x=VECTORS, y=LABELS)
    np.save(tmp_path / "one.npy", VECTORS)
    for name in ("cut.npz", "cut.safetensors"):
        (tmp_path / name).write_bytes(save().read_bytes()[:-40])
    for name, message in {
        "other.npz": r"no array named `features` or `labels` \(it has x, y\)",
        "one.npy": "np.savez",
        "cut.npz": "save it again",
        "cut.safetensors": "save it again",
        "absent.npz": "check the path",
        "given.npz@class_depth=1": "class_depth does not apply",
    }.items():
        with pytest.raises(ValueError, match=message):
            evaluate(tmp_path / name, "ncc", **SMALL)


FIRST_STAGE = Readout("first stage", lambda outputs: outputs.stages[0].maps)


class ReadsAStage(NCC):
    @property
    def needs(self):
        return Needs(FIRST_STAGE)


@pytest.mark.parametrize(
    ("features", "method", "message"),
    [
        (VECTORS, METHODS["fewture"], "its readout is MAPS"),
        (MAPS, METHODS["ifr"], "augmented views"),
        (MAPS, METHODS["tsa"], "the images"),
        (MAPS, ReadsAStage, "first stage"),
        (VECTORS, ReadsAStage, "first stage"),
    ],
)
def test_a_method_that_needs_more_is_refused_before_any_runs(features, method, message, save, tmp_path):
    with pytest.raises(ValueError, match=f"Method other needs .*{message}"):
        evaluate(save(features=features), {"ncc": NCC(), "other": method()}, workdir=tmp_path / "work", **SMALL)
    assert not (tmp_path / "work").exists()


def test_a_backbones_settings_are_refused(save, backbone):
    settings = {"backbone": backbone, "image_size": 84, "pooling": "mean", "precision": "mixed"}
    for key, value in [*settings.items(), ("backbone", "a/model"), ("preprocessing", {"crop_fraction": 1.0})]:
        with pytest.raises(ValueError, match=f"so {key} cannot apply"):
            evaluate(save(), "ncc", **SMALL, **{key: value})


def test_files_of_two_widths_run_together_but_not_with_images(save, shapes):
    files = [save(), save("narrow.npz", features=VECTORS[:, :3])]
    assert evaluate(files, "ncc", **SMALL).episodes == [e for f in files for e in evaluate(f, "ncc", **SMALL).episodes]
    with pytest.raises(ValueError, match=r"given\.npz holds features, and shapes does not"):
        evaluate([shapes, save()], "ncc", **SMALL)


def test_a_work_folder_knows_a_file_by_its_content(save, tmp_path, caplog):
    first = evaluate(save(), "ncc", workdir=tmp_path / "work", **SMALL)
    assert (
        evaluate(save(labels=LABELS.astype(str)), "ncc", workdir=tmp_path / "work", **SMALL).episodes == first.episodes
    )
    assert "Nothing runs" in caplog.text
    for change in ({"features": with_value(1)}, {"labels": LABELS[[1, 0, *range(2, 24)]]}):
        with pytest.raises(ValueError, match="different features"):
            evaluate(save(**change), "ncc", workdir=tmp_path / "work", **SMALL)


@pytest.mark.slow
def test_the_command_and_the_report_name_no_backbone(save, tmp_path, capsys):
    for name, features in {"a": VECTORS, "b": VECTORS[::-1]}.items():
        flags = [f"--config.{k}={v}" for k, v in SMALL.items()] + ["--config.methods=ncc"]
        path = save("x, y.npz", features=features)
        assert main(["evaluate", f"--config.datasets={path}", *flags, f"--workdir={tmp_path / name}"]) == 0
    printed, markdown = capsys.readouterr().out, write_report([tmp_path / "a", tmp_path / "b"])
    assert printed.count("episodes, given features\n") == markdown.count("episodes, given features\n") == 2
    written = [path.read_text() for kind in ("json", "csv", "html") for path in tmp_path.glob(f"a/**/*.{kind}")]
    assert len(written) > 2 and "resnet" not in "".join([printed, *written]).lower()


@pytest.mark.parametrize(
    "command",
    [
        "fit {} --output=model",
        "embed {} --output=new.npz",
        pytest.param(
            "train --config=train_supervised_small --config.datasets={} --workdir=model", marks=pytest.mark.slow
        ),
    ],
)
def test_other_commands_ask_for_images(command, save, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.format(save().name).split()) == 2
    assert ("give the images" if "train" in command else "This needs images") in capsys.readouterr().err
