"""DINOv2, DINOv3, SigLIP and CLIP against the `transformers` library."""

import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import load_backbone
from ifr_jax.backbones import Backbone
from ifr_jax.data.images import decode
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Representation
from tests.backbones.test_backbones import relative_error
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
def test_random_weights_match_transformers(case, tmp_path):
    class_name, config, size = (CASES | MORE_CASES)[case]
    theirs = saved_model(tmp_path, class_name, **config)
    images = 10 * synthetic_tensor("images", (2, size, size, 3))
    outputs = jax.jit(Backbone.outputs)(load_backbone(tmp_path, image_size=size), images)
    assert outputs.maps.shape == (2, size // 8, size // 8, 16)
    assert max(errors(outputs.maps, outputs.pooled, their_outputs(theirs, channels_first(images)))) < 1e-5


def test_only_the_size_that_it_was_trained_at_may_leave_a_margin(tmp_path):
    saved_model(tmp_path, "SiglipVisionModel", **VISION | {"image_size": 36})
    with pytest.raises(ValueError, match="multiple of 8"):
        load_backbone(tmp_path, image_size=44)


@SLOW
@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("facebook/dinov2-base", "BitImageProcessorPil"),
        ("facebook/dinov2-with-registers-small", "BitImageProcessorPil"),
        ("google/siglip-base-patch16-224", "SiglipImageProcessorPil"),
    ],
)
def test_the_hubs_weights_match_transformers_from_a_file(name, processor, tmp_path):
    photo(500, 375).save(path := tmp_path / "photo.jpg")
    prepared = getattr(transformers, processor).from_pretrained(name)(Image.open(path), return_tensors="pt")
    expected = their_outputs(transformers.AutoModel.from_pretrained(name), prepared["pixel_values"])

    embedder = Embedder(load_backbone(name))
    embedder.batch_size = jax.local_device_count()
    pixels = embedder.preprocessing.resize_compactly(decode(path.read_bytes(), path.name))
    found = errors(*embedder([pixels], [Representation.MAPS, Representation.POOLED]), expected)
    assert max(found) < 1e-4
