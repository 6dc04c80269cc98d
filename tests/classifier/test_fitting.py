"""Fitting, and adding to a classifier."""

import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.timing import Compilations
from ifr_jax import Classifier
from ifr_jax.classifier.fitting import padded_size
from ifr_jax.cli.main import main
from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import MAPS, POOLED
from ifr_jax.methods import IFRRelease, Pyramid
from tests.drawings import bar


def blot(kind, seed):
    """Noisy enough that some held-out images are wrong, so that the folds decide the calibration."""
    pixels = np.random.default_rng([kind, seed]).integers(0, 200, (8, 8, 3), np.uint8)
    pixels[2 * kind : 2 * kind + 2] += 40
    return pixels


def write_blots(root, kinds, seeds):
    for kind in kinds:
        (root / str(kind)).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            Image.fromarray(blot(kind, seed)).save(root / str(kind) / f"secret{seed}.png")
    return root


QUERIES = [blot(kind, seed) for kind in range(3) for seed in (100, 101)]


@pytest.fixture
def parts(tmp_path):
    """The later images' names, and the later class, sort before the earlier ones."""
    old = write_blots(tmp_path / "old", (1, 2), range(4, 9))
    new = write_blots(write_blots(tmp_path / "new", (0,), range(5)), (1,), range(4))
    for part in (old, new):
        shutil.copytree(part, tmp_path / "all", dirs_exist_ok=True)
    return old, new, tmp_path / "all"


def assert_same_answers(added, whole, queries):
    expected = whole.predict_proba(queries)
    assert expected.max() > 0.45, "Calibration has flattened the probabilities, so any two would agree."
    assert whole.report_.accuracy > 0 and added.report_.recalls == whole.report_.recalls
    np.testing.assert_allclose(added.predict_proba(queries), expected, atol=1e-4)
    np.testing.assert_allclose(added.score_samples(queries), whole.score_samples(queries), atol=1e-3)


def tint(kind, seed):
    """A random ViT's last layer cannot tell blots apart, but it can tell most of these."""
    rng = np.random.default_rng([kind, seed])
    colour = rng.integers(0, 120, 3)
    colour[kind] += 80
    return (colour + rng.integers(0, 50, (8, 8, 3))).astype(np.uint8)


def tints(kinds, seeds):
    return [tint(kind, seed) for kind in kinds for seed in seeds], [kind for kind in kinds for _ in seeds]


def test_adding_equals_one_fit_to_everything(vit, parts, tmp_path):
    old, new, everything = parts
    Classifier(backbone=vit).fit(old).save(tmp_path / "model")
    shutil.rmtree(old)
    assert main(["add", str(tmp_path / "model"), str(new)]) == 0
    added = Classifier.load(tmp_path / "model")
    assert_same_answers(added, Classifier(backbone=vit).fit(everything), QUERIES)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["url", "ifr"])
def test_adding_equals_one_fit_for_heads_that_take_steps(vit, tmp_path, method):
    (old, old_labels), (new, new_labels) = tints((1, 2), range(4, 9)), tints((0, 1), range(4))
    Classifier(method, vit).fit(old, old_labels).save(tmp_path / "model")
    added = Classifier.load(tmp_path / "model").partial_fit(new, new_labels)
    whole = Classifier(method, vit).fit(new + old, new_labels + old_labels)
    queries, _ = tints(range(3), (100, 101))
    assert_same_answers(added, whole, queries)


def test_several_sources_are_one(vit, parts):
    old, new, everything = parts
    several, whole = Classifier(backbone=vit).fit([old, new]), Classifier(backbone=vit).fit(everything)
    assert_same_answers(several, whole, QUERIES)


def test_a_folder_named_for_a_number_joins_that_class(vit, parts):
    fitted = Classifier(backbone=vit).partial_fit(QUERIES[2:], [1, 1, 2, 2], classes=[0, 1, 2])
    assert fitted.partial_fit(parts[0]).report_.class_sizes == {1: 7, 2: 7}
    assert fitted.partial_fit(parts[1]).classes_.tolist() == [0, 1, 2]


def test_an_addition_keeps_the_fitted_settings_and_names_a_new_revision(vit, parts, caplog):
    fitted = Classifier(Pyramid(ridge=0.5), vit).fit(parts[0]).set_params(method="pyramid")
    assert fitted.partial_fit(QUERIES[2:3], ["1"]).model_.method.ridge == 0.5 and "revision" not in caplog.text
    fitted.model_ = fitted.model_.replace(revision=1)
    assert fitted.partial_fit(parts[1]).model_.revision == Pyramid.revision
    assert f"fitted by revision 1 of pyramid. It is fitted again by revision {Pyramid.revision}" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [({"method": IFRRelease()}, "needs the old images"), ({"num_unlabelled": 128}, "unlabelled images too")],
)
def test_what_was_not_kept_is_named(saved, bars, change, message):
    loaded = Classifier.load(saved)
    loaded.model_ = loaded.model_.replace(**change)
    with pytest.raises(ValueError, match=message):
        loaded.partial_fit(bars)


def test_a_failed_addition_changes_nothing(vit, parts):
    old, new, _ = parts
    fitted = Classifier(backbone=vit).fit(old)
    before = fitted.predict_proba(QUERIES)
    (new / "0/secret0.png").write_text("broken")
    with pytest.raises(ValueError, match=r"secret0\.png"):
        fitted.partial_fit(new)
    np.testing.assert_array_equal(fitted.predict_proba(QUERIES), before)


def test_near_copies_of_a_saved_classifiers_images_do_not_narrow_what_is_familiar(vit, tmp_path):
    images, labels = [blot(kind, seed) for kind in range(2) for seed in range(4)], [0] * 4 + [1] * 4
    Classifier(backbone=vit).fit(images, labels).save(tmp_path / "model")
    brighter = [image + 1 for image in images]
    added = Classifier.load(tmp_path / "model").partial_fit(brighter, labels)
    whole = Classifier(backbone=vit).fit(images + brighter, labels * 2)
    np.testing.assert_allclose(added.score_samples(QUERIES), whole.score_samples(QUERIES), atol=1e-3)


def test_the_first_deep_images_bring_their_levels(vit, parts):
    deep = [image[..., 0] * np.uint16(16) for image in QUERIES[:2]]
    added = Classifier(backbone=vit).fit(parts[0]).partial_fit(deep, ["0", "0"])
    assert added.report_.levels == Classifier(backbone=vit).fit(deep, ["0", "0"]).report_.levels != ()


@pytest.mark.slow
def test_a_pool_can_come_with_the_addition(vit, parts):
    added = Classifier(backbone=vit).fit(parts[0]).partial_fit(parts[1], unlabelled=QUERIES)
    whole = Classifier(backbone=vit).fit(parts[2], unlabelled=QUERIES)
    assert whole.predict_proba(QUERIES).max() > 0.5 and added.model_.num_unlabelled
    np.testing.assert_allclose(added.predict_proba(QUERIES), whole.predict_proba(QUERIES), atol=1e-3)


@pytest.mark.parametrize("representation", [POOLED, MAPS], ids=["pooled", "maps"])
def test_supports_have_few_sizes_and_little_padding(representation):
    counts, needs = np.arange(1, 50_001), Needs(representation)
    sizes = np.array([padded_size(count, needs) for count in counts.tolist()])
    assert len(set(sizes)) < 50
    assert np.all((counts <= sizes) & (sizes <= np.maximum(counts + 127, 1.25 * counts)))


def test_another_number_of_images_compiles_nothing(vit):
    def fit(count):
        kinds = np.resize(["flat", "upright"], count)
        return Classifier(backbone=vit).fit([bar(kind, seed) for seed, kind in enumerate(kinds)], kinds)

    fit(10)
    with Compilations().during(on_any_thread=True) as compiled:
        reports = [fit(count).report_ for count in (13, 37)]
    assert ([report.num_held_out for report in reports], compiled) == ([13, 37], [])


def test_another_number_of_classes_compiles_nothing(vit):
    def fit(count):
        return Classifier(backbone=vit).fit([bar("flat", seed) for seed in range(16)], np.arange(16) % count)

    fit(3)
    with Compilations().during(on_any_thread=True) as compiled:
        classifiers = [fit(count) for count in (4, 8)]
    assert ([len(own.classes_) for own in classifiers], compiled) == ([4, 8], [])


@pytest.mark.slow
def test_hundreds_of_classes_of_two_images_fit(vit):
    rng, classes = np.random.default_rng(0), np.arange(320)
    patterns = rng.integers(0, 250, (len(classes), 1, 4, 4, 3))
    images = (patterns + rng.integers(0, 6, (len(classes), 3, 4, 4, 3))).astype(np.uint8)
    fitted = Classifier(backbone=vit).fit(images[:, :2].reshape(-1, 4, 4, 3), np.repeat(classes, 2))
    assert fitted.score(images[:, 2], classes) > 0.95


def test_there_are_fewer_views_as_the_images_grow_and_an_addition_follows(vit):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (129, 8, 8, 3), np.uint8), np.arange(129) % 2
    classifier = Classifier(backbone=vit).fit(images[:128], labels[:128])
    features = classifier.model_.support_features()
    assert len(features.views) == 3 and not np.allclose(features.views[0][-1], features.views[1][-1])
    assert len(classifier.partial_fit(images[128:], labels[128:]).model_.support_features().views) == 1
