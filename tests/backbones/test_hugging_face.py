"""ViT and DINOv2 against the `transformers` library."""

import json

import jax
import numpy as np
import pytest

from ifr_jax import load_backbone
from ifr_jax.backbones import hub
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.families import read_checkpoint
from ifr_jax.cli.main import main
from ifr_jax.storage.arrays import digest
from tests.backbones.test_backbones import relative_error
from tests.reference.synthetic_weights import synthetic_tensor
from tests.their_models import photo

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
transformers = pytest.importorskip("transformers", reason="transformers is in the dev extra")

DINOV2, VIT = "facebook/dinov2-small", "google/vit-base-patch16-224"


tokens = jax.jit(lambda backbone, images: backbone.tokens(images))


def run_theirs(model, images, **options):
    if model.config.model_type == "vit":
        options["interpolate_pos_encoding"] = True
    with torch.no_grad():
        return model(torch.tensor(images, dtype=model.dtype).permute(0, 3, 1, 2), **options)


@pytest.mark.parametrize(("name", "other_size"), [(DINOV2, 98), (VIT, 96)])
@pytest.mark.slow
def test_the_hubs_weights_match_transformers(name, other_size):
    backbone, theirs = load_backbone(name), transformers.AutoModel.from_pretrained(name).double()
    assert (backbone.preprocessing.image_size, backbone.saw_imagenet, backbone.temperature) == (224, True, None)
    for size in (224, other_size):
        images = backbone.preprocessing.normalise(np.asarray(photo(size, size), np.float32)[None] / 255)
        assert relative_error(tokens(backbone, images), run_theirs(theirs, images).last_hidden_state.numpy()) < 1e-5


@pytest.mark.parametrize(("name", "processor"), [(DINOV2, "BitImageProcessorPil"), (VIT, "ViTImageProcessorPil")])
@pytest.mark.slow
def test_preprocessing_matches_transformers(name, processor):
    ours = read_checkpoint(hub.download(name, lambda config: None)).facts.preprocessing
    theirs = getattr(transformers, processor).from_pretrained(name)
    for image in (photo(500, 375), photo(333, 500), photo(32, 32)):
        expected = theirs(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
        np.testing.assert_allclose(ours.normalise(ours.resize(image)), expected, atol=1e-6)


@pytest.fixture
def small(tmp_path):
    """A DINOv2 with a classifier and no standard size, and the folder that it is saved in."""
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "mlp_ratio": 2, "patch_size": 7}
    config = transformers.Dinov2Config(**sizes, image_size=35, layer_norm_eps=0.1)
    model = transformers.Dinov2ForImageClassification(config).eval()
    model.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in model.state_dict().items()})
    model.save_pretrained(tmp_path / "small")
    return model.dinov2, tmp_path / "small"


@pytest.mark.parametrize("size", [35, 56])
@pytest.mark.slow
def test_every_block_of_a_converted_model_matches(small, tmp_path, size):
    theirs, folder = small
    assert main(["convert", str(folder), "--output", str(tmp_path / "out"), f"--image-size={size}"]) == 0
    backbone = load_backbone(tmp_path / "out")
    assert backbone.saw_imagenet and digest(to_tensors(backbone)) == digest(to_tensors(load_backbone(folder)))
    images = 10 * synthetic_tensor("images", (3, size, size, 3))
    maps, outputs = jax.jit(lambda model: (model(images), model.block_outputs(images)))(backbone)
    expected = run_theirs(theirs, images, output_hidden_states=True)
    assert relative_error(maps, expected.last_hidden_state[:, 1:].numpy().reshape(3, size // 7, -1, 24)) < 1e-5
    assert relative_error(outputs, np.stack(expected.hidden_states[1:])) < 1e-5


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "beit"}, "type 'beit'.* Supported: "),
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'.* Choose from: gelu"),
        ("config.json", {"num_attention_heads": 5}, "does not divide"),
        ("config.json", {"num_hidden_layers": 1}, "unexpected: blocks.1"),
        ("config.json", None, "need their config.json"),
        ("preprocessor_config.json", {"crop_size": {"height": 28, "width": 35}}, "28 x 35, not square"),
        ("preprocessor_config.json", {"resample": 1}, "Choose from: bilinear, bicubic"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(small, file, changes, message):
    path = small[1] / file
    if changes is None:
        path.unlink()
    else:
        path.write_text(json.dumps(hub.read_json(path) | changes))
    with pytest.raises(ValueError, match=message):
        load_backbone(small[1])
