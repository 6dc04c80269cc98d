"""Exported classifiers, run by ONNX Runtime and OpenCV beside the classifier itself."""

import dataclasses
import json
import sys

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Classifier, Preprocessing
from ifr_jax.backbones.contract import wrap
from ifr_jax.classifier import export
from ifr_jax.classifier.export import COVERED_METHODS, Trial, export_model, primitives
from ifr_jax.classifier.export.graph import IMAGES, Graph, trace
from ifr_jax.classifier.export.resizing import add_levels, add_resizing
from ifr_jax.classifier.fitting import model_from_names
from ifr_jax.core.class_names import NameScores
from ifr_jax.errors import InputError
from ifr_jax.features.embedder import features_of
from ifr_jax.methods import Representation
from ifr_jax.runtime import devices
from tests.backbones.test_contract import ARCHITECTURES, small
from tests.drawings import bar
from tests.samples import OneLayer, on_small_network, random_episode, slow_except

# Those that both ONNX Runtime's CUDA provider and TensorRT list for float32, in opset 17.
ON_GPUS = {
    *("Abs", "Add", "ArgMax", "ArgMin", "AveragePool", "Cast", "Clip", "Concat", "Conv", "Cos", "CumSum", "Div", "Erf"),
    *("Exp", "Expand", "Floor", "Gather", "Identity", "Log", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Pad"),
    *("Pow", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Round", "Sigmoid", "Sign", "Sin"),
    *("Slice", "Sqrt", "Sub", "Tanh", "Transpose"),
}


def noise(count, height, width):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def run(file, images):
    """Returns ONNX Runtime's outputs, once OpenCV has given the same."""
    content = file if isinstance(file, bytes) else file.read_bytes()
    graph = onnx.shape_inference.infer_shapes(content).graph
    assert {node.op_type for node in graph.node} <= ON_GPUS
    assert onnx.TensorProto.BOOL not in {value.type.tensor_type.elem_type for value in graph.value_info}
    outputs = onnxruntime.InferenceSession(content).run(None, {IMAGES: images})
    network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    network.setInput(images)
    names = [output.name for output in graph.output]
    for name, found, wanted in zip(names, network.forward(names), outputs, strict=True):
        is_rounded = np.array_equal(wanted, wanted.round()) and wanted.max() > 100  # Pixels, of which a half may tie.
        atol = 1 if is_rounded else 0.02 if name == "familiarity" else 2e-3  # It is steep among images that are alike.
        np.testing.assert_allclose(found.reshape(wanted.shape), wanted, rtol=1e-3, atol=atol)
    return outputs


def run_graph(graph, names, images):
    model = graph.as_model({graph.add("Identity", name): None for name in names})
    return run(onnx.shape_inference.infer_shapes(model).SerializeToString(), images)


def assert_translated(function, images):
    """Compares a function of a batch of bytes with its translation."""
    graph, program = Graph(), trace(function, images[:1])
    program.inputs[0].name = graph.add("Reshape", graph.images, [-1, *images.shape[1:]])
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
        np.testing.assert_allclose(familiarity, classifier.score_samples(images), atol=10 * atol)  # It is steeper.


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
    resized = add_resizing(graph, add_levels(graph, None), preprocessing)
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


@pytest.mark.parametrize(
    ("network", "method", "dtype"),
    [
        ("ResNet18", "ncc", np.uint16),
        ("ViT", "ncc", np.uint8),
        pytest.param("ResNet18", "pyramid", np.uint8, marks=pytest.mark.slow),
        pytest.param("ViT", "pyramid", np.uint16, marks=pytest.mark.slow),
        pytest.param("ViT", "ncc", np.float32, marks=pytest.mark.slow),
    ],
)
def test_one_file_gives_the_labels_of_raw_images_in_both_runtimes(network, method, dtype, tmp_path):
    black, step = {np.uint8: (0, 1), np.uint16: (1000, 12), np.float32: (-40, 0.5)}[dtype]

    def images(*size):
        """Two classes that differ only in brightness, which wrong levels would lose."""
        greys = noise(8, *size)[..., :1] // 4 + np.arange(8)[:, None, None, None] % 2 * 150
        return (black + step * greys).astype(dtype)

    for number, image in enumerate(images(40, 40)):
        (folder := tmp_path / "scans" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"scan{number}.tiff")
    classifier = Classifier(method, small(network)).fit(tmp_path / "scans")
    classifier.export(path := tmp_path / "model.onnx")
    assert b"scan" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes()
    for size in [(23, 31), (90, 57)]:
        raw = images(*size).repeat(3, axis=3)
        probabilities, _ = run(path, raw if dtype is np.uint8 else raw.astype(np.float32))
        np.testing.assert_allclose(probabilities, classifier.predict_proba(raw), atol=5e-3)
        assert probabilities.argmax(axis=1).tolist() == [0, 1] * 4
    if dtype is np.uint16:  # The same file takes an 8-bit image, once that is spread over its levels.
        (low, high), pixels = json.loads(onnx.load(path).metadata_props[1].value), noise(8, 23, 31)
        probabilities, _ = run(path, np.float32(low + pixels * ((high - low) / 255)))
        np.testing.assert_allclose(probabilities, classifier.predict_proba(pixels), atol=5e-3)


@pytest.mark.slow
def test_a_joint_backbone_with_names_resizes_for_each_member(bars, tmp_path):
    classifier = Classifier("ncc", small("Joint")).fit(bars)
    vectors = np.random.default_rng(0).normal(size=(2, classifier.model_.vectors.shape[1]))
    names = NameScores(jnp.asarray(vectors), jnp.array([0.1, -0.1]), jnp.array(0.5))
    classifier.model_ = classifier.model_.replace(names=names, scale=1.0)
    export_model(classifier.model_, tmp_path / "joint.onnx")
    assert_answers_alike(classifier, tmp_path / "joint.onnx", atol=2e-3)


@pytest.mark.slow
def test_a_backbone_with_rounded_products_runs_in_float32(bars, vit, tmp_path):
    """This is the default classifier's form on a processor that has bfloat16."""
    rounded = nnx.clone(vit)
    rounded.architecture = dataclasses.replace(vit.architecture, rounds_products=True)
    (classifier := Classifier(backbone=rounded).fit(bars)).export(path := tmp_path / "model.onnx")
    assert onnx.TensorProto.BFLOAT16 not in {weights.data_type for weights in onnx.load(path).graph.initializer}
    assert_answers_alike(classifier, path, atol=0.01)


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


def test_only_an_unchanged_export_is_replaced(model, tmp_path):
    export_model(model, path := tmp_path / "model.onnx")
    export_model(model, path)
    edited = onnx.load(path)
    edited.metadata_props.add(key="owner", value="me")
    for theirs in (Graph().as_model({}), edited):
        onnx.save(theirs, path)
        with pytest.raises(InputError, match="--overwrite"):
            export_model(model, path)
        assert onnx.load(path) == theirs
    export_model(model, path, overwrite=True)
    assert len(onnx.load(path).metadata_props) == 2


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
