"""ResNets, ViT, Swin, ResNet-12 and Conv-4 from the files of timm, FewTURE, DINO, iBOT and the few-shot papers."""

import argparse
import functools
import itertools
import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from PIL import Image

from ifr_jax import Preprocessing, load_backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.families import FAMILIES, read_checkpoint
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.registry import create
from ifr_jax.cli.main import main
from ifr_jax.methods import Representation
from ifr_jax.storage.arrays import digest
from tests.backbones.comparing import channels_last, from_file, outputs_of, relative_error, tokens_of
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import REFERENCE, without_notes
from tests.their_models import channels_first, photo, torch

FEWTURE = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bilinear", 0.875, False)
CIFAR_FS = Preprocessing(224, (0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023), "bilinear", 0.875, False)
DINO = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bicubic", 0.875, True)
loaded = functools.cache(load_backbone)


@functools.cache
def tensors_of(model):
    shapes = json.loads((REFERENCE / "backbone_shapes.json").read_text())[model]
    return {name: synthetic_tensor(name, tuple(shape)) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    # Each file has the other's name, which must not matter.
    paths = {"vit_tiny": folder / "swin_tiny.pth", "swin_tiny": folder / "vit_tiny.pth"}
    for model, path in paths.items():
        safetensors.numpy.save_file(tensors_of(model), path)
    return paths


def state_dict(tensors, prefix=""):
    return {prefix + name: torch.tensor(tensor) for name, tensor in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-6)])
@pytest.mark.parametrize(
    ("case", "model", "size", "map_shape"),
    [
        ("vit_tiny", "vit_tiny", 224, (1, 14, 14, 192)),
        ("vit_tiny_96", "vit_tiny", 96, (1, 6, 6, 192)),
        ("swin_tiny", "swin_tiny", 224, (1, 7, 7, 768)),
    ],
)
def test_tokens_match_fewtures(weights, case, model, size, map_shape, dtype, tolerance):
    images = (10 * synthetic_tensor("images", (1, size, size, 3))).astype(dtype)
    expected = np.load(REFERENCE / "backbones.npz")[case]
    backbone = loaded(weights[model], image_size=size)
    with jax.enable_x64(dtype == "float64"):
        tokens, maps = tokens_of(backbone, images), jax.eval_shape(lambda: backbone(images))
    assert (tokens.shape, tokens.dtype, maps.shape) == (expected.shape, dtype, map_shape)
    assert relative_error(tokens, expected) < tolerance


@pytest.mark.slow
def test_swin_pads_partial_windows_as_fewture_does(weights):
    # FewTURE's Swin-Tiny in float64: the first channels of each image's mean token.
    expected = [[-1.835824, 1.867555, 0.07078, 0.513255], [-1.95116, 1.787584, -0.272578, 0.349075]]
    images = 10 * synthetic_tensor("images", (2, 96, 96, 3))
    tokens = tokens_of(loaded(weights["swin_tiny"], image_size=224), images)
    assert tokens.shape == (2, 1 + 3 * 3, 768)
    np.testing.assert_allclose(tokens[:, 0, :4], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "prefix", "preprocessing", "saw_imagenet"),
    [
        ({"dataset": "miniimagenet"}, "backbone.", FEWTURE, False),
        ({"dataset": "cifar_fs"}, "module.backbone.", CIFAR_FS, False),
        ({"data_path": "imagenet/train"}, "backbone.", DINO, None),
    ],
    ids=["fewture", "fewture_cifar_fs", "ibot"],
)
def test_a_pretrained_checkpoint_gives_its_teacher(tmp_path, arguments, prefix, preprocessing, saw_imagenet):
    tensors = tensors_of("vit_tiny")
    head = {prefix.replace("backbone", "head") + "last_layer.weight_v": torch.ones(8, 4)}
    content = {
        "student": state_dict({name: -tensor for name, tensor in tensors.items()}, "module.backbone."),
        "teacher": state_dict(tensors, prefix) | head,
        "optimizer": {"param_groups": [{"lr": np.float64(5e-4)}]},
        "args": argparse.Namespace(**arguments),
    }
    torch.save(content, tmp_path / "checkpoint.pth")
    found = read_checkpoint(tmp_path / "checkpoint.pth")
    assert digest(found.tensors) == digest(tensors)
    assert (found.facts.preprocessing, found.facts.saw_imagenet) == (preprocessing, saw_imagenet)
    assert found.facts.temperature is None


def write_meta_best(folder, model, *unused):
    params = state_dict(tensors_of(model) | dict.fromkeys(unused, np.ones((3, 3), int)))
    torch.save({"params": params, "val_acc": np.float64(0.8), "temp_sim": np.float64(0.04)}, folder / "meta_best.pth")
    return folder / "meta_best.pth"


@pytest.mark.slow
def test_a_meta_fine_tuned_checkpoint_survives_conversion(tmp_path, capsys):
    path = write_meta_best(tmp_path, "vit_tiny", "masked_embed")
    assert main(["convert", str(path), "--output", str(tmp_path / "out")]) == 0
    assert "ViT/16 of width 192, for 224 px images, with temperature 0.04." in capsys.readouterr().out
    backbone = load_backbone(tmp_path / "out")
    assert digest(to_tensors(backbone)) == digest(tensors_of("vit_tiny"))
    assert backbone.architecture == read_checkpoint(path).architecture
    assert (backbone.preprocessing, backbone.saw_imagenet, backbone.temperature) == (FEWTURE, False, 0.04)


@pytest.mark.slow
def test_a_meta_fine_tuned_swin_is_read_without_its_head_and_its_indices(tmp_path):
    path = write_meta_best(tmp_path, "swin_tiny", "head.weight", "layers.0.blocks.0.attn.relative_position_index")
    tensors, architecture, facts = read_checkpoint(path)
    assert (digest(tensors), str(architecture)) == (digest(tensors_of("swin_tiny")), "Swin-Tiny")
    assert (facts.preprocessing, facts.saw_imagenet, facts.temperature) == (FEWTURE, False, 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("tau", [-2.97, float("nan"), "0.05"])
def test_an_impossible_temperature_is_refused(tmp_path, tau):
    torch.save({"params": state_dict(tensors_of("vit_tiny")), "temp_sim": tau}, tmp_path / "meta_best.pth")
    with pytest.raises(ValueError, match=r"temp_sim .* must be a positive number"):
        load_backbone(tmp_path / "meta_best.pth")


@pytest.mark.parametrize(("width", "num_heads", "patch_size", "grid_size"), [(384, 6, 8, 28), (768, 12, 14, 37)])
def test_a_vits_size_is_read_from_its_tensors(tmp_path, width, num_heads, patch_size, grid_size):
    tensors = {
        "patch_embed.proj.weight": np.ones((width, 3, patch_size, patch_size)),
        "pos_embed": np.ones((1, 1 + grid_size**2, width)),
        "blocks.0.ls1.gamma": np.ones(width),
    }
    safetensors.numpy.save_file(tensors, tmp_path / "weights")
    found = read_checkpoint(tmp_path / "weights").architecture
    assert (found.num_heads, found.patch_size, found.grid_size) == (num_heads, patch_size, grid_size)
    assert found.layer_scale


def test_a_timm_folder_supplies_a_vits_preprocessing(weights, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(weights["vit_tiny"])
    settings = {"mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 384, 384], "crop_pct": 0.9}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    backbone = load_backbone(tmp_path)
    assert backbone.preprocessing == Preprocessing(384, (0.5,) * 3, (0.5,) * 3, "bicubic", 0.9, True)
    assert backbone.saw_imagenet is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"stem.0.weight": np.ones(3)}, "no known architecture"),
        (lambda vit: vit | {"patch_embed.proj.weight": np.ones((320, 3, 16, 16))}, "no known architecture"),
        (lambda vit: vit | {"dist_token": np.ones((1, 1, 192))}, "unexpected: dist_token"),
        (lambda vit: {name: x for name, x in vit.items() if ".11." not in name}, "missing: blocks.11."),
    ],
)
def test_another_architecture_is_refused_with_those_that_load(tmp_path, capsys, change, message):
    safetensors.numpy.save_file(change(tensors_of("vit_tiny")), tmp_path / "weights")
    assert main(["convert", str(tmp_path / "weights"), "--output", str(tmp_path / "out")]) == 2
    (line,) = without_notes(capsys.readouterr().err)
    assert all(part in line for part in (message, "ResNeXt", "ViT (FewTURE", "DINOv2", "Swin-Tiny"))


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [
        ("vit_tiny", 84, "multiple of 16 from 16 to 1024, such as 80 or 96"),
        ("swin_tiny", 16, "multiple of 32 from 32 to 1024, such as 32."),
    ],
)
def test_an_image_size_is_refused_with_those_that_work(weights, model, size, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(weights[model], image_size=size)


def their_resnet(tensors):
    from benchmarks.pytorch.backbones import FoldedResNet

    return FoldedResNet({name: torch.tensor(tensor) for name, tensor in tensors.items()})


def random_tensors(architecture):
    shapes = to_tensors(
        jax.tree.map(lambda x: np.zeros(x.shape), nnx.eval_shape(lambda: create(architecture, Preprocessing(32))))
    )
    return {name: synthetic_tensor(name, tensor.shape) for name, tensor in shapes.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("resnet14", {"depths": (1, 1, 3, 1)}),
        ("wide_resnet17_2", {"block": "bottleneck", "depths": (2, 1, 1, 1), "widening": 2}),
        ("resnext14_2x4d", {"block": "bottleneck", "depths": (1, 1, 1, 1), "widening": 2, "groups": 2}),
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


@pytest.mark.slow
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
    assert relative_error(from_file(f"{name}@{commit}", path, Representation.MAPS)[0], channels_last(expected)) < 1e-4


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


@pytest.mark.slow
@pytest.mark.parametrize(("make", "pooled_width"), [(their_resnet12, 7), (their_conv4, 5 * 5 * 7)])
def test_a_network_for_one_channel_reads_grey_images_as_omniglots_papers_do(make, pooled_width, tmp_path):
    theirs = make(itertools.pairwise((1, 4, 5, 6, 7))).eval()
    theirs.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in theirs.state_dict().items()})
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data[0] *= -1  # Ours pools before it normalises.
    torch.save(theirs.state_dict(), tmp_path / "grey.pth")
    backbone, grey = load_backbone(tmp_path / "grey.pth"), np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    images = backbone.preprocessing.normalise(backbone.preprocessing.resize(Image.fromarray(grey).convert("RGB")))
    expected = channels_last(theirs(torch.tensor(1 - grey / 255, dtype=torch.float32)[None, None]))
    for form in (backbone, backbone.for_device(28)):
        assert relative_error(outputs_of(form, images[None]).maps, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("make", "pooled_width"), [(their_resnet12, 7), (their_conv4, 5 * 5 * 7)])
def test_the_few_shot_networks_match_pytorch_as_feat_saves_them(make, pooled_width, tmp_path):
    theirs = make(itertools.pairwise((3, 4, 5, 6, 7))).eval()
    theirs.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in theirs.state_dict().items()})
    torch.save({"params": theirs.state_dict(prefix="encoder.") | {"fc.bias": torch.ones(3)}}, tmp_path / "best.pth")
    backbone, images = load_backbone(tmp_path / "best.pth"), 10 * synthetic_tensor("images", (2, 84, 84, 3))
    for form in (backbone, backbone.for_device(84)):
        assert relative_error(outputs_of(form, images).maps, channels_last(theirs(channels_first(images)))) < 1e-5
    assert (backbone.pooled_width(), backbone.preprocessing.image_size) == (pooled_width, 84)
