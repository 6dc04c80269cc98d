"""Weights load as what they are, or the message says what was found."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from ifr_jax import Preprocessing, load_backbone
from ifr_jax.backbones.checkpoints import rename, to_tensors
from ifr_jax.backbones.families.timm import FEWTURE
from ifr_jax.backbones.hub import SHORT_NAMES
from ifr_jax.backbones.loading import is_short_name
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.registry import create
from ifr_jax.backbones.saving import weights_hash, write_converted
from ifr_jax.storage.arrays import digest
from tests.their_models import VISION, saved_model, torch

RESNET = ResNetArchitecture("imagenet", 2, "bottleneck", (1, 1, 1, 1))
VIT = ViTArchitecture(192, 12, 3, 8)
TIMM_VIT = {"architecture": "vit_tiny_patch16_224"}


@functools.cache
def tensors_of(architecture):
    rng = np.random.default_rng(0)
    graph, state = nnx.split(nnx.eval_shape(lambda: create(architecture, Preprocessing())))
    return to_tensors(nnx.merge(graph, jax.tree.map(lambda x: rng.random(x.shape, np.float32), state)))


def write(folder, tensors, config=None, name="model.safetensors"):
    safetensors.numpy.save_file(dict(tensors), folder / name)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder / name


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def state_dict(tensors):
    return {name: torch.tensor(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["model.safetensors", "renamed.safetensors"])
def test_timms_config_decides_the_heads_and_the_crop(tmp_path, name):
    stated = {"model_args": {"num_heads": 12}, "pretrained_cfg": {"crop_mode": "squash", "crop_pct": 1.0}}
    backbone = load_backbone(write(tmp_path, tensors_of(VIT), TIMM_VIT | stated, name))
    assert backbone.architecture == ViTArchitecture(192, 12, 12, 8)
    assert backbone.preprocessing == Preprocessing(interpolation="bicubic")


def test_the_licence_is_the_cards_where_the_config_is_silent(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    assert load_backbone(write(tmp_path, tensors_of(RESNET))).facts.licence is None
    assert (
        load_backbone(write(tmp_path, tensors_of(RESNET), {"architecture": "resnet14"})).facts.licence == "apache-2.0"
    )


def test_heads_that_are_assumed_are_logged_and_unknown_ones_are_asked_for(tmp_path, caplog):
    caplog.set_level("INFO", "ifr_jax")
    assert load_backbone(write(tmp_path, tensors_of(VIT))).architecture == VIT
    assert "so it is given 3" in caplog.text
    narrow = ViTArchitecture(12, 12, 4, 8)
    with pytest.raises(ValueError, match="For a ViT of width 12") as refusal:
        load_backbone(write(tmp_path, tensors_of(narrow)))
    advice = re.search(r"\{.*\}", str(refusal.value))[0].replace("N", "4")
    assert load_backbone(write(tmp_path, tensors_of(narrow), json.loads(advice))).architecture == narrow


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        (VIT, TIMM_VIT | {"model_args": {"act_layer": "quick_gelu"}}, "sets act_layer to 'quick_gelu'"),
        (VIT, TIMM_VIT | {"model_args": {"num_heads": 5}}, "multiple of its num_heads"),
        (VIT, TIMM_VIT | {"model_args": [12]}, "must map names to values"),
        (VIT, TIMM_VIT | {"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode 'border'"),
        (RESNET, {"architecture": "resnet14", "model_args": {"output_stride": 8}}, "sets output_stride to 8"),
        (RESNET, {"architecture": "resnetblur14"}, "resnetblur14 is not a plain ResNet"),
        (RESNET, {"architecture": "resnet50"}, "those of a ResNet-14.* names 'resnet50'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, architecture, config, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(write(tmp_path, tensors_of(architecture), config))


@pytest.mark.parametrize("architecture", [RESNET, VIT], ids=["resnet", "vit"])
@pytest.mark.parametrize(
    "wrapping",
    [
        {"^": "_orig_mod."},
        {"^": "module._orig_mod.backbone."},
        {"^": "model.encoder_q."},
        {r"\.(\d)\.(?=[a-z])": r".\1._checkpoint_wrapped_module."},
    ],
)
def test_wrappers_are_seen_through(tmp_path, architecture, wrapping):
    wrapped = rename({**tensors_of(architecture), "head.bias": np.ones(2)}, wrapping)
    assert weights_hash(load_backbone(write(tmp_path, wrapped))) == digest(tensors_of(architecture))


@pytest.mark.parametrize("prefix", ["model.encoder.", "backbone."])
def test_what_lies_beside_the_network_is_left_out_and_named(tmp_path, caplog, prefix):
    beside = dict.fromkeys(["model.fc.weight", "temp"], np.ones(2))
    backbone = load_backbone(write(tmp_path, under(prefix, tensors_of(RESNET)) | beside))
    assert weights_hash(backbone) == digest(tensors_of(RESNET))
    assert "These are left out: temp." in caplog.text


def test_only_a_backbone_hides_a_short_name(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fast").mkdir()
    shutil.copytree(saved, tmp_path / "best")
    assert all(map(is_short_name, SHORT_NAMES))
    backbone = load_backbone(write(tmp_path / "fast", tensors_of(RESNET)))
    write_converted(backbone, tmp_path / "accurate")
    assert [weights_hash(load_backbone(name)) for name in ("fast", "accurate")] == 2 * [digest(tensors_of(RESNET))]


def test_a_resnet_whose_parts_are_numbered_loads(tmp_path):
    numbers = {"^conv1": "net.0", "^bn1": "net.1"} | {f"^layer{i}": f"net.{3 + i}" for i in range(1, 5)}
    backbone = load_backbone(write(tmp_path, rename(tensors_of(RESNET), numbers)))
    assert weights_hash(backbone) == digest(tensors_of(RESNET))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: {"stem.kernel": np.ones(2)}, r"Its tensors are stem\.kernel\. Supported: .*SigLIP"),
        (lambda: under("a.", tensors_of(VIT)) | under("b.", tensors_of(VIT)), r"under each of a\., b\., save one"),
        (lambda: under("module.", tensors_of(VIT)) | tensors_of(VIT), "holds both"),
        (lambda: under("net.", tensors_of(VIT) | {"stain.matrix": np.ones(2)}), r"unexpected: stain\.matrix"),
    ],
)
def test_a_refusal_shows_what_was_found(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(write(tmp_path, tensors()))


def test_a_checkpoints_only_state_dict_is_found_under_any_key(tmp_path):
    state, path = state_dict(tensors_of(VIT)), tmp_path / "last.pt"
    torch.save({"epoch": 3, "rng": torch.ones(2), "net": state}, path)
    assert weights_hash(load_backbone(path)) == digest(tensors_of(VIT))
    for content, message in [({"a": state, "b": state}, r"under \['a', 'b'\]"), ({"epoch": 3}, "only the keys epoch")]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_backbone(path)


def test_a_teacher_without_arguments_is_fewtures(tmp_path, caplog):
    torch.save({"teacher": state_dict(under("backbone.", tensors_of(VIT)))}, tmp_path / "checkpoint1600.pth")
    backbone = load_backbone(tmp_path / "checkpoint1600.pth")
    assert (backbone.preprocessing, backbone.saw_imagenet) == (FEWTURE, False)
    assert "one of FewTURE's downloads" in caplog.text


def test_an_old_pytorch_is_named(tmp_path, monkeypatch):
    torch.save(state_dict(tensors_of(VIT)), tmp_path / "model.pth")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ValueError, match=r"needs PyTorch 2\.6 or later, not 2\.5\.1"):
        load_backbone(tmp_path / "model.pth")


def test_shards_load_as_the_whole_does_and_a_missing_one_is_named(tmp_path, caplog):
    model = saved_model(tmp_path / "whole", "ViTModel", **VISION)
    model.save_pretrained(tmp_path / "split", max_shard_size="10KB")
    first, *others = sorted((tmp_path / "split").glob("*.safetensors"))
    assert others and weights_hash(load_backbone(tmp_path / "split")) == weights_hash(load_backbone(tmp_path / "whole"))
    assert "has no preprocessor_config.json" in caplog.text
    first.unlink()
    with pytest.raises(ValueError, match=first.name):
        load_backbone(tmp_path / "split")
