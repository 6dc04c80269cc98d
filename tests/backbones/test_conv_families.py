"""ResNets, ConvNeXt, ResNet-12 and Conv-4 against PyTorch."""

import itertools
import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from ifr_jax import Preprocessing, load_backbone
from ifr_jax.backbones import Backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.families import FAMILIES, read_checkpoint
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.registry import create
from ifr_jax.data.images import decode
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Representation
from tests.backbones.test_backbones import relative_error
from tests.reference.synthetic_weights import synthetic_tensor
from tests.their_models import channels_first, photo, saved_model, torch, transformers

SLOW = pytest.mark.slow
RESNET = {"embedding_size": 2, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, 2, 1]}
CONVNEXT = {"num_stages": 2, "hidden_sizes": [6, 8], "depths": [1, 2]}

outputs_of = jax.jit(Backbone.outputs)


def their_resnet(tensors):
    from benchmarks.pytorch.backbones import FoldedResNet

    return FoldedResNet({name: torch.tensor(tensor) for name, tensor in tensors.items()})


def channels_last(maps):
    return maps.detach().permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("ResNetForImageClassification", RESNET),
        ("ConvNextV2Model", CONVNEXT),
        pytest.param("ResNetModel", RESNET | {"downsample_in_bottleneck": True}, marks=SLOW),
        pytest.param("ResNetModel", RESNET | {"layer_type": "basic", "embedding_size": 8}, marks=SLOW),
        pytest.param("ConvNextForImageClassification", {"hidden_sizes": [4, 6, 8, 10]}, marks=SLOW),
        pytest.param("ConvNextModel", CONVNEXT | {"layer_scale_init_value": 0.0, "patch_size": 2}, marks=SLOW),
        pytest.param("ConvNextV2ForImageClassification", CONVNEXT | {"hidden_act": "silu"}, marks=SLOW),
    ],
)
def test_random_weights_match_transformers(class_name, config, tmp_path):
    images = 10 * synthetic_tensor("images", (2, 45, 45, 3))
    expected = saved_model(tmp_path, class_name, **config).base_model(channels_first(images))
    found = outputs_of(load_backbone(tmp_path, image_size=45), images)
    assert relative_error(found.maps, channels_last(expected.last_hidden_state)) < 1e-5
    assert relative_error(found.pooled, expected.pooler_output.detach().flatten(1).numpy()) < 1e-5


def test_a_convnext_refuses_an_image_that_would_leave_no_maps(tmp_path):
    saved_model(tmp_path, "ConvNextModel", hidden_sizes=[2] * 4, depths=[1] * 4)
    with pytest.raises(ValueError, match="use 32 or more"):
        load_backbone(tmp_path, image_size=31)


def random_tensors(architecture):
    shapes = to_tensors(create(architecture, Preprocessing(32)))
    return {name: synthetic_tensor(name, tensor.shape) for name, tensor in shapes.items()}


@SLOW
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("resnet34", {"depths": (3, 4, 6, 3)}),
        ("wide_resnet50_2", {"block": "bottleneck", "depths": (3, 4, 6, 3), "widening": 2}),
        ("resnext26_2x4d", {"block": "bottleneck", "widening": 2, "groups": 2}),
    ],
)
def test_timms_resnets_match_pytorch_in_their_quickest_form(name, fields, tmp_path):
    tensors = random_tensors(architecture := ResNetArchitecture("imagenet", 4, **fields))
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
    backbone, images = load_backbone(tmp_path), 10 * synthetic_tensor("images", (2, 75, 75, 3))
    expected = their_resnet(tensors)(channels_first(images))
    assert backbone.architecture == architecture
    assert relative_error(outputs_of(backbone.for_device(75), images).maps, channels_last(expected)) < 1e-5


@pytest.mark.parametrize("tried_first", ["ResNet-12", "ResNet, Wide"])
def test_a_bottleneck_resnet_is_not_taken_for_resnet_12_whichever_family_is_tried_first(tried_first, tmp_path):
    (description,) = (description for description in FAMILIES if description.startswith(tried_first))
    FAMILIES[description] = FAMILIES.pop(description)
    architecture = ResNetArchitecture("imagenet", 2, "bottleneck", (1, 1, 1, 1))
    safetensors.numpy.save_file(random_tensors(architecture), tmp_path / "bare.safetensors")
    assert read_checkpoint(tmp_path / "bare.safetensors").architecture == architecture


def from_file(name, path):
    embedder = Embedder(load_backbone(name))
    embedder.batch_size = jax.local_device_count()
    pixels = embedder.preprocessing.resize_compactly(decode(path.read_bytes(), path.name))
    return embedder([pixels], [Representation.MAPS])[0]


@SLOW
def test_microsofts_resnet_matches_transformers_from_a_file(tmp_path):
    name = "microsoft/resnet-50"
    photo(500, 375).save(path := tmp_path / "photo.jpg")
    prepared = transformers.ConvNextImageProcessorPil.from_pretrained(name)(Image.open(path), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**prepared).last_hidden_state
    assert relative_error(from_file(name, path), channels_last(expected)) < 1e-4


@SLOW
def test_timms_resnet_50_matches_pytorch_from_a_file(tmp_path):
    """timm resizes the shorter side to 224 / 0.95, rounded down, and keeps the centre."""
    name = "timm/resnet50.a1_in1k"
    photo(500, 375).save(path := tmp_path / "photo.jpg")
    cropped = Image.open(path).resize((313, 235), Image.Resampling.BICUBIC).crop((44, 6, 268, 230))
    images = (np.asarray(cropped)[None] / 255 - Preprocessing.mean) / Preprocessing.std
    weights = Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    commit = weights.parent.name  # Both sides must read the same one.
    network = their_resnet(safetensors.numpy.load_file(weights))
    expected = network(channels_first(images).float())
    assert relative_error(from_file(f"{name}@{commit}", path), channels_last(expected)) < 1e-4


class ResidualBlock(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        for number, width in enumerate((inputs, outputs, outputs), 1):
            self.add_module(f"conv{number}", torch.nn.Conv2d(width, outputs, 3, padding=1, bias=False))
            self.add_module(f"bn{number}", torch.nn.BatchNorm2d(outputs))
        shortcut = torch.nn.Conv2d(inputs, outputs, 1, bias=False), torch.nn.BatchNorm2d(outputs)
        self.downsample, self.leak = torch.nn.Sequential(*shortcut), torch.nn.LeakyReLU(0.1)

    def forward(self, x):
        path = torch.nn.Sequential(
            self.conv1, self.bn1, self.leak, self.conv2, self.bn2, self.leak, self.conv3, self.bn3
        )
        return torch.nn.functional.max_pool2d(self.leak(path(x) + self.downsample(x)), 2)


def their_resnet12(sizes):
    network = torch.nn.Sequential()
    for number, size in enumerate(sizes, 1):
        network.add_module(f"layer{number}", torch.nn.Sequential(ResidualBlock(*size)))
    return network


def their_conv4(sizes):
    nn = torch.nn
    blocks = ((nn.Conv2d(*size, 3, padding=1), nn.BatchNorm2d(size[1]), nn.ReLU(), nn.MaxPool2d(2)) for size in sizes)
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


@SLOW
@pytest.mark.parametrize(("make", "pooled_width"), [(their_resnet12, 7), (their_conv4, 5 * 5 * 7)])
def test_the_few_shot_networks_match_pytorch_as_feat_saves_them(make, pooled_width, tmp_path):
    theirs = make(itertools.pairwise((3, 4, 5, 6, 7))).eval()
    theirs.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in theirs.state_dict().items()})
    torch.save({"params": theirs.state_dict(prefix="encoder.") | {"fc.bias": torch.ones(3)}}, tmp_path / "best.pth")
    backbone, images = load_backbone(tmp_path / "best.pth"), 10 * synthetic_tensor("images", (2, 84, 84, 3))
    for form in (backbone, backbone.for_device(84)):
        assert relative_error(outputs_of(form, images).maps, channels_last(theirs(channels_first(images)))) < 1e-5
    assert (backbone.pooled_width(), backbone.preprocessing.image_size) == (pooled_width, 84)
