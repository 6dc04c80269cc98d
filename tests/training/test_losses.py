"""Each training loss against a plain implementation, in NumPy with loops."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax, softmax

from ifr_jax import Preprocessing, Support, episode_loss
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.models.resnet import ResNet18, ResNetArchitecture
from ifr_jax.data.levels import Decoding
from ifr_jax.data.sources import open_dataset
from ifr_jax.methods import IFR, NCC, URL, FewTURE, Pyramid
from ifr_jax.training import self_supervised
from ifr_jax.training.data import Corpus
from ifr_jax.training.distillation import Distillation
from ifr_jax.training.meta import Meta
from ifr_jax.training.objective import Batch, Time
from ifr_jax.training.self_supervised import SelfSupervised
from ifr_jax.training.supervised import Head, Supervised
from tests.drawings import small_vit
from tests.samples import OneLayer

pytestmark = pytest.mark.usefixtures("float64")

KEY, PLAIN = jax.random.key(0), {"shift": 0, "color_jitter": False}
PIXELS = np.random.default_rng(0).random((12, 16, 16, 3))
LABELS = np.arange(12) % 3


def maps_of(backbone, pixels):
    return np.asarray(backbone(backbone.preprocessing.normalise(pixels)))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def cross_entropy(logits, labels):
    return np.mean([-log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


def network(seed, cosine=True):
    return nnx.Dict(backbone=wrap(OneLayer(seed=seed)), head=Head(12, 3, cosine, nnx.Rngs(seed)))


def classified(head, vectors):
    return 10 * unit(vectors) @ unit(np.asarray(head.linear.kernel[...]).T).T


@pytest.mark.parametrize("cosine", [True, False])
def test_the_supervised_loss(cosine):
    model = network(0, cosine)
    vectors = maps_of(model.backbone, PIXELS).mean(axis=(1, 2))
    logits = classified(model.head, vectors) if cosine else vectors @ model.head.linear.kernel[...]
    loss, _ = Supervised(**PLAIN).loss(model, Batch(PIXELS, LABELS), KEY, Time(0, 0))
    assert loss == pytest.approx(cross_entropy(logits, LABELS), rel=1e-6)


@pytest.mark.slow
def test_the_distillation_loss():
    def hsic(a, b):
        def kernel(x):
            squares = np.array([[np.sum((u - v) ** 2) for u in unit(x)] for v in unit(x)])
            centring = np.eye(len(x)) - 1 / len(x)
            return centring @ np.exp(-squares / (2 * np.median(squares[squares > 0]))) @ centring

        return np.trace(kernel(a) @ kernel(b))

    student, teachers = [network(0), network(1)], [network(2), network(3)]
    adaptors = np.random.default_rng(1).normal(size=(2, 12, 12))
    model = nnx.Dict(
        backbone=student[0].backbone,
        heads=nnx.List([each.head for each in student]),
        adaptors=nnx.List([nnx.Param(adaptor) for adaptor in adaptors]),
        frozen=nnx.List(teachers),
    )
    parts, expected = (slice(7), slice(7, 12)), 0
    for d, w in enumerate((4 * (1 - 15 / 50), 0)):
        mine, theirs = (maps_of(b, PIXELS[parts[d]]).mean(axis=(1, 2)) for b in (model.backbone, teachers[d].backbone))
        logits, adapted = classified(student[d].head, mine), mine @ adaptors[d]
        p, q = softmax(classified(teachers[d].head, theirs) / 4, axis=1), softmax(logits / 4, axis=1)
        cka = hsic(theirs, adapted) / np.sqrt(hsic(theirs, theirs) * hsic(adapted, adapted))
        expected += cross_entropy(logits, LABELS[parts[d]]) + w * (16 * np.sum(p * np.log(p / q)) / len(p) + 1 - cka)
    objective = Distillation(**PLAIN, restart_steps=10, weights=(4, 1), periods=(5, 1))
    loss, _ = objective.loss(model, Batch(*([x[part] for part in parts] for x in (PIXELS, LABELS))), KEY, Time(15, 0))
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_the_self_supervised_loss_and_its_averages(monkeypatch):
    rng = np.random.default_rng(0)
    large, small, masked = rng.random((4, 32, 32, 3)), rng.random((6, 16, 16, 3)), rng.random((4, 4, 4)) < 0.4
    masked[1] = False
    monkeypatch.setattr(self_supervised, "random_crops", lambda key, size, **_: large if size == 32 else small)
    monkeypatch.setattr(self_supervised, "block_masks", lambda *_: jax.numpy.asarray(masked))
    objective = SelfSupervised(num_outputs=5, hidden_width=32, num_local=3, local_size=16, warmup=0.1, momentum=0.9)
    model = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), objective.model(small_vit(), None, nnx.Rngs(0)))
    centres, student, teacher = np.array(model.centres[...]), model.student, model.frozen

    hidden = student.tokens(large, on_patches=lambda x: np.where(masked[..., None], model.mask_token[...], x))
    taught, learned = np.asarray(teacher.project(teacher.tokens(large))), np.asarray(student.project(hidden))
    classes = np.concatenate([learned[:, 0], student.project(student.tokens(small))[:, 0]]).reshape(5, 2, 5)

    def error(target, centre, temperature, logits):
        return -softmax((target - centre) / temperature) @ log_softmax(logits / 0.1)

    pairs = [(t, s, b) for t in range(2) for s in range(5) for b in range(2) if s != t]
    expected = np.mean([error(taught[2 * t + b, 0], centres[0], 0.04, classes[s, b]) for t, s, b in pairs])
    for crop in (0, 2, 3):
        places = 1 + np.flatnonzero(masked[crop])
        expected += np.mean([error(taught[crop, p], centres[1], 0.055, learned[crop, p]) for p in places]) / 4
    loss, _ = objective.loss(model, Batch(large[:2]), KEY, Time(15, 0.15))
    assert loss == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(model.centres[0], 0.9 * centres[0] + 0.1 * taught[:, 0].mean(axis=0))

    old, new = (np.array(each.backbone.cls_token[...]) for each in (teacher, student))
    objective.after_step(model, Time(50, 0.5))
    np.testing.assert_allclose(teacher.backbone.cls_token[...], 0.95 * old + 0.05 * new)


@pytest.mark.slow
def test_half_the_masks_are_empty_and_none_hides_more_than_half():
    shares = np.asarray(self_supervised.block_masks(KEY, 400, 14)).mean(axis=(1, 2))
    assert 0.4 < np.mean(shares == 0) < 0.62 and shares.max() <= 0.5 and 0.2 < shares[shares > 0].mean() < 0.32


def test_the_episodic_loss(shapes):
    objective, backbone = Meta(ways=3, shots=2, queries=2), OneLayer()
    corpus = Corpus({"shapes": open_dataset(str(shapes))}, [Decoding()], backbone.preprocessing)
    (images,), (labels,) = objective.draw(corpus, np.random.default_rng(0))
    assert (images[2 * labels] // 6).tolist() == (images[6:] // 6).tolist() and len(set(images)) == 12
    assert sorted(labels) == [0, 0, 1, 1, 2, 2] != labels.tolist()

    vectors = maps_of(backbone, PIXELS).mean(axis=(1, 2))
    logits = 10 * unit(vectors[6:]) @ unit(vectors[:6].reshape(3, 2, -1).mean(axis=1)).T
    batch = Batch(PIXELS[None], np.array([[0, 0, 1, 1, 2, 2]]))
    loss, _ = objective.loss(objective.model(wrap(backbone), corpus, nnx.Rngs(0)), batch, KEY, Time(0, 0))
    assert loss == pytest.approx(cross_entropy(logits, [0, 0, 1, 1, 2, 2]), rel=1e-6)


def loss_of(method, backbone, pixels):
    return episode_loss(method, backbone, Support(pixels[:6], LABELS[:6], 3), pixels[6:], LABELS[6:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [URL(num_steps=3), IFR(alpha=0.5, init_scale=1.0, num_steps=2, augmentations=("crop",)), Pyramid()],
    ids=lambda method: type(method).__name__,
)
def test_gradients_reach_pixels_and_weights_through_adaptation(method):
    variables = jax.tree.map(np.float64, (method, OneLayer(), PIXELS))
    both, rng = jax.jit(jax.value_and_grad(lambda variables: loss_of(*variables))), np.random.default_rng(0)
    for moving in range(3):
        direction = [
            jax.tree.map(lambda x, on=i == moving: on * rng.normal(size=x.shape), v) for i, v in enumerate(variables)
        ]
        direction = tuple(direction)
        above, below = (both(jax.tree.map(lambda x, d, h=h: x + h * d, variables, direction))[0] for h in (1e-7, -1e-7))
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, both(variables)[1], direction)))
        assert float(slope) == pytest.approx(float(above - below) / 2e-7, rel=1e-4) and abs(slope) > 1e-5


@pytest.mark.slow
def test_padded_queries_change_nothing():
    support, padded = Support(PIXELS[:6], LABELS[:6], 3), np.concatenate([PIXELS[6:], np.nan * PIXELS[:1]])
    assert episode_loss(NCC(), OneLayer(), support, padded, [*LABELS[6:], -1]) == pytest.approx(
        loss_of(NCC(), OneLayer(), PIXELS)
    )


@pytest.mark.slow
def test_fewture_can_treat_its_weights_as_constants():
    gradients = [
        jax.grad(loss_of)(FewTURE(0.3, num_steps=2, constant_weights=c), OneLayer(), PIXELS) for c in (False, True)
    ]
    assert [(g.learning_rate != 0, g.temperature != 0) for g in gradients] == [(True, True), (False, True)]


@pytest.mark.slow
def test_memory_grows_by_the_carried_state_and_not_the_activations():
    backbone = nnx.eval_shape(lambda: OneLayer(128))

    def temporary_bytes(num_steps):
        method = IFR(alpha=0.5, init_scale=1.0, num_steps=num_steps, num_views=0)
        pixels = jax.ShapeDtypeStruct((12, 128, 128, 3), "float32")
        return jax.jit(jax.grad(loss_of)).lower(method, backbone, pixels).compile().memory_analysis().temp_size_in_bytes

    attention_weights = 4 * (6 * 16 * 16) ** 2
    assert (temporary_bytes(42) - temporary_bytes(2)) / 40 < attention_weights / 100


def test_a_narrow_resnet_has_the_channels_that_it_says():
    backbone = nnx.eval_shape(lambda: ResNet18(ResNetArchitecture("url", 3), Preprocessing(16), rngs=nnx.Rngs(0)))
    assert jax.eval_shape(ResNet18.__call__, backbone, PIXELS).shape[-1] == 24


@pytest.mark.parametrize(
    ("change", "labels", "message"),
    [
        (np.asarray, [0, 2], "below num_classes"),
        (np.asarray, [0.0, 1.0], "whole numbers"),
        (np.uint8, [0, 1], "give floats"),
        (lambda x: x[:, :12, :12], [0, 1], "cannot take image_size 12"),
    ],
)
def test_the_episode_loss_refuses_bad_queries(vit, change, labels, message):
    pixels = np.zeros((2, 16, 16, 3), np.float32)
    with pytest.raises(ValueError, match=message):
        episode_loss(NCC(), vit, Support(pixels, [0, 1], 2), change(pixels), labels)


@pytest.mark.slow
def test_an_episode_of_padding_has_no_loss(backbone):
    pixels = np.zeros((2, 16, 16, 3), np.float32)
    assert episode_loss(NCC(), backbone, Support(pixels, [0, 1], 2), pixels, [-1, -1]) == 0
