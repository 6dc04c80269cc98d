"""Each family of the `transformers` library, against that library."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import load_backbone
from ifr_jax.backbones import hub
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.families import read_checkpoint
from ifr_jax.cli.main import main
from ifr_jax.methods import Representation
from ifr_jax.storage.arrays import digest
from tests.backbones.comparing import channels_last, from_file, outputs_of, relative_error, tokens_of
from tests.reference.synthetic_weights import synthetic_tensor
from tests.their_models import TEXT, VISION, channels_first, photo, saved_model, torch, transformers

DINOV2 = {key: value for key, value in VISION.items() if key != "intermediate_size"}
SLOW = pytest.mark.slow

# A class of that library, its config, and an image size.
CASES = {
    "registers, shrunk": ("Dinov2WithRegistersModel", DINOV2 | {"image_size": 56, "use_swiglu_ffn": True}, 24),
    "DINOv3": ("DINOv3ViTModel", VISION | {"num_register_tokens": 3, "rope_theta": 30.0}, 40),
    "SigLIP": ("SiglipModel", {"vision_config": VISION, "text_config": TEXT}, 32),
    "CLIP": ("CLIPModel", {"vision_config": VISION, "text_config": TEXT, "projection_dim": 10}, 32),
}
MORE_CASES = {
    "registers, enlarged": ("Dinov2WithRegistersForImageClassification", DINOV2 | {"num_register_tokens": 1}, 56),
    "SwiGLU without biases": ("Dinov2Model", DINOV2 | {"use_swiglu_ffn": True, "qkv_bias": False}, 32),
    "DINOv3, gated": ("DINOv3ViTModel", VISION | {"use_gated_mlp": True, "hidden_act": "silu", "key_bias": True}, 32),
    "DINOv3 without biases": (
        "DINOv3ViTModel",
        VISION | dict.fromkeys(["query_bias", "value_bias", "proj_bias", "mlp_bias"], False),
        32,
    ),
    "SigLIP with a margin": ("SiglipVisionModel", VISION | {"image_size": 36}, 36),
    "SigLIP, enlarged": ("SiglipForImageClassification", {"vision_config": VISION, "text_config": TEXT}, 48),
    "CLIP, enlarged": ("CLIPVisionModelWithProjection", VISION | {"projection_dim": 10, "hidden_act": "gelu"}, 48),
    "CLIP without its projection": ("CLIPVisionModel", VISION, 32),
    "ViT": ("ViTForImageClassification", VISION | {"qkv_bias": False, "hidden_act": "gelu_new"}, 32),
}

RESNET = {"embedding_size": 2, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, 2, 1]}
CONVNEXT = {"num_stages": 2, "hidden_sizes": [6, 8], "depths": [1, 2]}

DINOV2_SMALL, VIT_BASE = "facebook/dinov2-small", "google/vit-base-patch16-224"


@torch.no_grad()
def their_outputs(model, pixels):
    """Returns the last tokens after the final norm, and the model's own embedding."""
    tower = next(
        (child for child in model.children() if hasattr(child, "embeddings") and hasattr(child.config, "patch_size")),
        model,
    )
    takes_flag = tower.config.model_type.startswith(("vit", "clip", "siglip"))
    outputs = tower(pixels, **({"interpolate_pos_encoding": True} if takes_flag else {}))
    tokens, pooled = outputs.last_hidden_state, outputs.pooler_output
    if tower.config.model_type.startswith("clip"):
        tokens, pooled = tower.post_layernorm(tokens), getattr(model, "visual_projection", torch.nn.Identity())(pooled)
    return tokens.numpy(), (tokens[:, 0] if pooled is None else pooled).numpy()


def errors(maps, pooled, expected):
    tokens, embedding = expected
    patches = np.reshape(maps, (len(maps), -1, maps.shape[-1]))
    return relative_error(patches, tokens[:, -patches.shape[1] :]), relative_error(pooled, embedding)


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case, marks=SLOW) for case in MORE_CASES)])
def test_vits_match_on_random_weights(case, tmp_path):
    class_name, config, size = (CASES | MORE_CASES)[case]
    theirs = saved_model(tmp_path, class_name, **config)
    images = 10 * synthetic_tensor("images", (2, size, size, 3))
    outputs = outputs_of(load_backbone(tmp_path, image_size=size), images)
    assert outputs.maps.shape == (2, size // 8, size // 8, 16)
    assert max(errors(outputs.maps, outputs.pooled, their_outputs(theirs, channels_first(images)))) < 1e-5


def test_only_the_size_that_it_was_trained_at_may_leave_a_margin(tmp_path):
    saved_model(tmp_path, "SiglipVisionModel", **VISION | {"image_size": 36})
    with pytest.raises(ValueError, match="multiple of 8"):
        load_backbone(tmp_path, image_size=44)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("facebook/dinov2-with-registers-small", "BitImageProcessorPil"),
        ("google/siglip-base-patch16-224", "SiglipImageProcessorPil"),
    ],
)
def test_the_hubs_weights_match_transformers_from_a_file(name, processor, tmp_path):
    photo(500, 375).save(path := tmp_path / "photo.jpg")
    prepared = getattr(transformers, processor).from_pretrained(name)(Image.open(path), return_tensors="pt")
    expected = their_outputs(transformers.AutoModel.from_pretrained(name), prepared["pixel_values"])

    found = errors(*from_file(name, path, Representation.MAPS, Representation.POOLED), expected)
    assert max(found) < 1e-4


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("ResNetForImageClassification", RESNET),
        ("ConvNextV2Model", CONVNEXT),
        pytest.param("ResNetModel", RESNET | {"downsample_in_bottleneck": True}, marks=SLOW),
        pytest.param("ResNetModel", RESNET | {"layer_type": "basic", "embedding_size": 8}, marks=SLOW),
        pytest.param(
            "ConvNextForImageClassification", {"hidden_sizes": [4, 6, 8, 10], "depths": [1, 1, 2, 1]}, marks=SLOW
        ),
        pytest.param("ConvNextModel", CONVNEXT | {"layer_scale_init_value": 0.0, "patch_size": 2}, marks=SLOW),
        pytest.param("ConvNextV2ForImageClassification", CONVNEXT | {"hidden_act": "silu"}, marks=SLOW),
    ],
)
def test_convolutional_networks_match_on_random_weights(class_name, config, tmp_path):
    images = 10 * synthetic_tensor("images", (2, 45, 45, 3))
    expected = saved_model(tmp_path, class_name, **config).base_model(channels_first(images))
    found = outputs_of(load_backbone(tmp_path, image_size=45), images)
    assert relative_error(found.maps, channels_last(expected.last_hidden_state)) < 1e-5
    assert relative_error(found.pooled, expected.pooler_output.detach().flatten(1).numpy()) < 1e-5


def test_a_convnext_refuses_an_image_that_would_leave_no_maps(tmp_path):
    saved_model(tmp_path, "ConvNextModel", hidden_sizes=[2] * 4, depths=[1] * 4)
    with pytest.raises(ValueError, match="use 32 or more"):
        load_backbone(tmp_path, image_size=31)


@pytest.mark.slow
def test_microsofts_resnet_matches_transformers_from_a_file(tmp_path):
    name = "microsoft/resnet-50"
    photo(500, 375).save(path := tmp_path / "photo.jpg")
    prepared = transformers.ConvNextImageProcessorPil.from_pretrained(name)(Image.open(path), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**prepared).last_hidden_state
    assert relative_error(from_file(name, path, Representation.MAPS)[0], channels_last(expected)) < 1e-4


def run_theirs(model, images, **options):
    if model.config.model_type == "vit":
        options["interpolate_pos_encoding"] = True
    with torch.no_grad():
        return model(torch.tensor(images, dtype=model.dtype).permute(0, 3, 1, 2), **options)


@pytest.mark.parametrize(("name", "other_size"), [(DINOV2_SMALL, 98), (VIT_BASE, 96)])
@pytest.mark.slow
def test_the_hubs_weights_match_transformers(name, other_size):
    backbone, theirs = load_backbone(name), transformers.AutoModel.from_pretrained(name).double()
    assert (backbone.preprocessing.image_size, backbone.temperature) == (224, None)
    assert backbone.saw_imagenet is (True if name == VIT_BASE else None)  # Its head has ImageNet's labels.
    for size in (224, other_size):
        images = backbone.preprocessing.normalise(np.asarray(photo(size, size), np.float32)[None] / 255)
        assert relative_error(tokens_of(backbone, images), run_theirs(theirs, images).last_hidden_state.numpy()) < 1e-5


@pytest.mark.parametrize(
    ("name", "processor"), [(DINOV2_SMALL, "BitImageProcessorPil"), (VIT_BASE, "ViTImageProcessorPil")]
)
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


@pytest.mark.slow
def test_every_block_of_a_converted_model_matches(small, tmp_path):
    (theirs, folder), size = small, 56
    assert main(["convert", str(folder), "--output", str(tmp_path / "out"), f"--image-size={size}"]) == 0
    backbone = load_backbone(tmp_path / "out")
    assert backbone.saw_imagenet is None and digest(to_tensors(backbone)) == digest(to_tensors(load_backbone(folder)))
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
