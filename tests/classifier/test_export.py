"""Exported classifiers, run by ONNX Runtime beside the classifier itself."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Classifier, Preprocessing
from ifr_jax.backbones.contract import wrap
from ifr_jax.classifier import export
from ifr_jax.classifier.export import COVERED_METHODS, Trial, export_model, primitives
from ifr_jax.classifier.export.graph import IMAGES, Graph, add_resizing, trace
from ifr_jax.classifier.fitting import model_from_names
from ifr_jax.core.class_names import NameScores
from ifr_jax.data.levels import INTEGER, Decoding, Levels
from ifr_jax.errors import InputError
from ifr_jax.features.embedder import features_of
from ifr_jax.methods import Representation
from ifr_jax.runtime import devices
from tests.backbones.test_contract import ARCHITECTURES, small
from tests.drawings import bar
from tests.samples import OneLayer, on_small_network, random_episode, slow_except

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def noise(count, height, width):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def run(file, images):
    return onnxruntime.InferenceSession(file).run(None, {IMAGES: images})


def run_graph(graph, names, images):
    outputs = {graph.add("Cast", name, to=np.dtype(np.float32)): None for name in names}
    return run(graph.as_model(outputs).SerializeToString(), images)


def assert_translated(function, images):
    """Compares a function of a batch of bytes with its translation."""
    graph, program = Graph(), trace(function, images[:1])
    program.inputs[0].name = IMAGES
    for step in program.steps:
        primitives.translate(graph, step)
    expected = jax.tree.leaves(jax.jit(function)(images))
    for found, wanted in zip(run_graph(graph, program.outputs, images), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)
        assert found.shape == wanted.shape


def assert_answers_alike(classifier, path, atol):
    for height, width in [(20, 27), (150, 61)]:
        pictures = [Image.fromarray(bar(kind, 7)).convert("RGB") for kind in ("flat", "upright", "flat")]
        images = np.stack([picture.resize((width, height)) for picture in pictures]) // 2 + noise(3, height, width) // 4
        probabilities, familiarity = run(path, images)
        np.testing.assert_allclose(probabilities, classifier.predict_proba(images), atol=atol)
        np.testing.assert_allclose(familiarity, classifier.score_samples(images), atol=atol)


@pytest.fixture(scope="module")
def model(bars, backbone):
    return Classifier("ncc", backbone).fit(bars).model_


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "aligned"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"crop_fraction": 0.85, "keep_aspect_ratio": True},
        {"crop_fraction": 0.82, "keep_aspect_ratio": True, "rounds_as_timm": True},
    ],
)
def test_resizing_is_the_preprocessings_to_within_one_level(interpolation, settings):
    preprocessing, graph = Preprocessing(16, interpolation=interpolation, **settings), Graph()
    resized = add_resizing(graph, preprocessing)
    level = 1 if preprocessing.compact_type is np.uint8 else 1 / 255
    for size in [(1, 1), (5, 9), (16, 16), (19, 21), (16, 40), (101, 47), (3, 200)]:
        images = noise(2, *size)
        expected = np.stack([preprocessing.resize_compactly(Image.fromarray(image)) for image in images])
        errors = (run_graph(graph, [resized], images)[0] - expected) / level
        assert np.abs(errors).max() <= 1 and abs(errors.mean()) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in ARCHITECTURES if name != "Joint"),
        *((name, "accelerator") for name in ("ResNet18", "ConvNeXt", "ViT")),
    ],
)
def test_every_network_is_translated(name, device, monkeypatch):
    if device == "accelerator":
        monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    readouts, size = [Representation.POOLED, Representation.STAGES], 32 if device == "cpu" else 48  # To trace anew.
    assert_translated(lambda pixels: features_of(small(name), pixels, readouts), noise(3, size, size))


@pytest.mark.parametrize("name", slow_except(COVERED_METHODS, "ncc"))
def test_every_method_that_the_refusal_names_is_translated(name):
    method, (support, _) = on_small_network(name), random_episode()
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(method.fit, jax.tree.map(jnp.asarray, support))
    state = jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)
    assert_translated(lambda pixels: method.predict(state, pixels.reshape(-1, 2, 3, 6) / 255), noise(3, 2, 6))


@pytest.mark.slow
def test_what_a_users_module_may_hold_is_translated():
    def function(pixels):
        x = pixels / 255
        pooled = nnx.avg_pool(x, (3, 2), (2, 1), "SAME"), nnx.max_pool(-x, (2, 3), (1, 2), "SAME")
        activated = nnx.elu(x - 0.5), nnx.softplus(x), nnx.leaky_relu(x - 0.5), nnx.hard_swish(x), x**3
        return pooled, activated, x.argmax(axis=2), jnp.stack([x, -x], axis=2), jnp.where(x > 0.3, x < 0.6, x != 0)

    assert_translated(function, noise(2, 7, 6))


@pytest.mark.slow
def test_the_file_answers_as_the_classifier_does_and_holds_nothing_of_its_images(classifier, bars, tmp_path):
    agreement = export_model(classifier.model_, path := tmp_path / "new" / "bars.onnx")
    assert agreement.num_same_labels == agreement.num_images and "8 of 8 trial images" in str(agreement)
    assert_answers_alike(classifier, path, atol=2e-3)

    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [("images", "tensor(uint8)", [*"NHW", 3])]
    assert [(x.name, x.shape) for x in session.get_outputs()] == [("probabilities", ["N", 2]), ("familiarity", ["N"])]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["flat", "upright"]
    assert bars.name.encode() not in path.read_bytes()
    assert onnx.TensorProto.UINT8 not in {constant.data_type for constant in onnx.load(path).graph.initializer}


@pytest.mark.slow
def test_a_joint_backbone_with_names_resizes_for_each_member(bars, tmp_path):
    classifier = Classifier("ncc", small("Joint")).fit(bars)
    vectors = np.random.default_rng(0).normal(size=(2, classifier.model_.vectors.shape[1]))
    names = NameScores(jnp.asarray(vectors), jnp.array([0.1, -0.1]), jnp.array(0.5))
    classifier.model_ = classifier.model_.replace(names=names, scale=1.0)
    export_model(classifier.model_, tmp_path / "joint.onnx")
    assert_answers_alike(classifier, tmp_path / "joint.onnx", atol=2e-3)


@pytest.mark.slow
def test_int8_is_smaller_and_no_image_affects_another(bars, tmp_path, caplog):
    wide = OneLayer()
    wide.conv = nnx.Conv(3, 256, (8, 8), 8, rngs=nnx.Rngs(0))
    classifier, exact, rounded = Classifier("ncc", wide).fit(bars), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    agreements = export_model(classifier.model_, exact), export_model(classifier.model_, rounded, int8=True)
    assert agreements[0] != agreements[1] and "measure the file's accuracy" in caplog.text
    assert rounded.stat().st_size < 0.4 * exact.stat().st_size
    assert_answers_alike(classifier, rounded, atol=0.02)
    onnx.checker.check_model(rounded, full_check=True)
    images = noise(3, 20, 20)
    np.testing.assert_allclose(run(rounded, images)[0][:1], run(rounded, images[:1])[0], atol=1e-6)


@pytest.mark.slow
def test_it_says_what_the_file_cannot_carry(model, tmp_path, caplog):
    export_model(model, path := tmp_path / "model.onnx")
    assert not caplog.text
    decoding = Decoding((Levels(INTEGER, 100, 4095),))
    export_model(model.replace(decoding=decoding), path)
    assert "100 as black and 4095 as white" in caplog.text and "no familiarity" not in caplog.text

    from_names = model_from_names(model.vectors[[0, -1]], ('é"\n', (1, None)), model.backbone)
    export_model(from_names, path)
    assert "no familiarity" in caplog.text
    familiarity = run(path, noise(2, 9, 9))[1]
    assert familiarity.shape == (2,) and np.isnan(familiarity).all()
    assert json.loads(onnx.load(path).metadata_props[0].value) == ['é"\n', [1, None]]


@pytest.mark.slow
def test_a_graph_that_answers_otherwise_leaves_the_earlier_export(model, tmp_path, monkeypatch):
    export_model(model, path := tmp_path / "out" / "model.onnx")
    earlier = path.read_bytes()
    monkeypatch.setitem(primitives._RULES, "max", primitives._RULES["min"])
    with pytest.raises(InputError, match="does not answer as the classifier does"):
        export_model(model, path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == earlier


@pytest.mark.slow
def test_the_check_allows_a_step_in_familiarity_but_no_wrong_one(model, tmp_path):
    export_model(model, path := tmp_path / "model.onnx")
    trial = Trial.of(model)
    for errors, is_close in [(np.eye(8)[3] / 4, True), (np.full(8, 0.03), False), (np.full(8, np.nan), False)]:
        expected = trial.expected._replace(familiarity=trial.expected.familiarity + errors)
        assert trial._replace(expected=expected).compare(path.read_bytes()).is_close == is_close


def test_only_an_earlier_export_is_replaced(model, tmp_path):
    theirs = Graph().as_model({}).SerializeToString()
    (tmp_path / "theirs.onnx").write_bytes(theirs)
    for path in (tmp_path / "theirs.onnx", tmp_path):
        with pytest.raises(InputError, match="is not an earlier export"):
            export_model(model, path)
    assert (tmp_path / "theirs.onnx").read_bytes() == theirs


def test_an_operation_with_no_translation_is_named_with_the_methods_covered(model, tmp_path):
    class Sorting(OneLayer):
        def __call__(self, images):
            return jnp.sort(super().__call__(images))

    with pytest.raises(InputError, match=r"Cannot export ncc .* `sort` .* pyramid, .* probe"):
        export_model(model.replace(backbone=wrap(Sorting())), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_weights_past_the_limit_are_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MAX_BYTES", 5000)
    with pytest.raises(InputError, match="holds 2 GB"):
        export_model(model, tmp_path / "model.onnx")


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(model, package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"pip install 'ifr_jax\[onnx\]'"):
        export_model(model, tmp_path / "model.onnx")
