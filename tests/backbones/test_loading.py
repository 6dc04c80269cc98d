"""Loading a backbone from a weights file or a converted folder."""

import argparse
import collections
import dataclasses
import json
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flax import linen, nnx
from PIL import Image

from ifr_jax import load_backbone
from ifr_jax.backbones.checkpoints import read_weights, to_tensors
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.cli.main import main
from ifr_jax.storage.arrays import digest
from tests.backbones.comparing import relative_error
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import REFERENCE

forward = jax.jit(lambda backbone, images: backbone(images))


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is an optional extra")


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), pytest.param("float64", 1e-6, marks=pytest.mark.slow)]
)
def test_urls_resnet_matches_the_original(url_weights, dtype, tolerance):
    images = (10 * synthetic_tensor("images", (2, 84, 84, 3))).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        maps = forward(load_backbone(url_weights), images)
    assert (maps.shape, maps.dtype) == ((2, 6, 6, 512), dtype)
    assert relative_error(maps, np.load(REFERENCE / "backbones.npz")["url_resnet18"]) < tolerance


@pytest.mark.slow
def test_the_hubs_resnet_matches_pytorch_on_the_tuned_path(torch):
    from safetensors.torch import load_file

    from benchmarks.pytorch.methods import resnet18

    images = 10 * synthetic_tensor("images", (2, 168, 168, 3))
    weights = load_file(huggingface_hub.hf_hub_download(DEFAULT_BACKBONE, "model.safetensors"))
    expected = resnet18(weights, torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()
    assert relative_error(forward(load_backbone().for_device(168), images), expected) < 1e-5


@pytest.mark.slow
def test_preprocessing_travels_with_the_weights(url_weights):
    assert load_backbone().preprocessing == Preprocessing(168, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bilinear")
    url = load_backbone(url_weights).preprocessing
    pixels = url.normalise(url.resize(Image.new("RGB", (30, 200), (0, 255, 0))))
    np.testing.assert_array_equal(pixels, np.broadcast_to([-1, 1, -1], (84, 84, 3)))


def test_a_timm_folder_supplies_its_own_mean(url_weights, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(url_weights)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0, 0.1, 0.2], "std": [1, 2, 3]}}))
    preprocessing = load_backbone(tmp_path).preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0, 0.1, 0.2), (1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("is_zip", "prefix"), [(True, ""), (False, "module.")])
def test_a_checkpoint_as_url_saves_it_loads(torch, url_tensors, tmp_path, is_zip, prefix):
    extras = {"cls_fn.0.weight": np.ones((512, 7)), "bn1.num_batches_tracked": np.array(3)}
    state = {prefix + name: torch.tensor(tensor) for name, tensor in (url_tensors | extras).items()}
    content = {
        "epoch": np.int64(3),
        "args": argparse.Namespace(rate=0.03),
        "state_dict": state,
        "best_val_acc": np.float64(0.7),
        "epoch_loss": {"dtd": [np.float32(1.0)]},
    }
    torch.save(content, tmp_path / "model_best.pth.tar", _use_new_zipfile_serialization=is_zip)
    assert digest(to_tensors(load_backbone(tmp_path / "model_best.pth.tar"))) == digest(url_tensors)


@pytest.mark.slow
def test_a_checkpoint_cannot_run_code(torch, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": {"weight": torch.ones(2)}, "args": Payload()}, tmp_path / "model.pth")
    assert read_weights(tmp_path / "model.pth")[0]["weight"]().tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


class Settings(dict):
    pass


@dataclasses.dataclass(slots=True)
class Schedule:
    steps: int = 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_zip", "more"),
    [(False, []), (True, [Settings(a=1), collections.deque([1])]), (True, [Schedule(), np.random.default_rng(0)])],
    ids=["old format", "containers", "objects"],
)
def test_tensors_are_read_whatever_lies_beside_them(torch, tmp_path, is_zip, more):
    usual = [tmp_path, np.arange(3), np.uint8(7), np.str_("a"), collections.defaultdict(list, a=[1])]
    content = {"state_dict": {"weight": torch.ones(2)}, "beside": usual + more, "temp_sim": np.float32(0.5)}
    torch.save(content, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip)
    readers, extras = read_weights(tmp_path / "last.ckpt")
    assert (readers["weight"]().tolist(), extras["temp_sim"]) == ([1, 1], 0.5)


def test_an_adapter_is_never_ignored(url_tensors, tmp_path):
    safetensors.numpy.save_file(url_tensors, tmp_path / "model.safetensors")
    (tmp_path / "adapter_model.safetensors").touch()
    for name in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=r"adapter_model.safetensors belongs to an adapter.* merge_and_unload"):
            load_backbone(name)
    within = {f"net.{name}": tensor for name, tensor in url_tensors.items()} | {"lora_A.weight": np.ones(2)}
    safetensors.numpy.save_file(within, tmp_path / "both.safetensors")
    with pytest.raises(ValueError, match=r"LoRA adapter's tensors, such as lora_A\.weight"):
        load_backbone(tmp_path / "both.safetensors")


def test_a_checkpoint_without_pytorch_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model.pth").write_bytes(b"PK\x03\x04" + bytes(20))
    with pytest.raises(ValueError, match="pip install torch"):
        load_backbone(tmp_path / "model.pth")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_weights_load(url_tensors, tmp_path, dtype):
    halved = {name: tensor.astype(dtype) for name, tensor in url_tensors.items()}
    safetensors.numpy.save_file(halved, tmp_path / "half")
    found = to_tensors(load_backbone(tmp_path / "half"))["conv1.weight"]
    np.testing.assert_array_equal(found, halved["conv1.weight"].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.1.bn1.bias": None}, "missing: layer2.1.bn1.bias"),
        ({"layer1.2.conv1.weight": np.ones((64, 64, 3, 3))}, "unexpected: layer1.2.conv1.weight"),
        ({"conv1.weight": np.ones((64, 3, 3, 3))}, "wrong shape: conv1.weight"),
        ({"bn1.bias": np.full(64, np.nan)}, "not finite: bn1.bias"),
    ],
)
def test_mismatched_tensors_are_listed(url_tensors, tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (url_tensors | changes).items() if tensor is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=message):
        load_backbone(tmp_path / "other.safetensors")


def test_what_is_not_weights_is_refused(url_weights, tmp_path, monkeypatch):
    def unavailable(*arguments, **options):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unavailable)
    (tmp_path / "cut.safetensors").write_bytes(url_weights.read_bytes()[:50_000])
    (tmp_path / "page.pth").write_text("<html>Quota exceeded</html>")
    for name, message in {
        tmp_path / "cut.safetensors": "Cannot read",
        tmp_path / "page.pth": "neither a safetensors file nor",
        tmp_path: "holds no backbone",
        "weights/missing.pth": "does not exist",
        "timm/resnet81": r"Hub did not supply it \(404 Client Error\)",
    }.items():
        with pytest.raises(ValueError, match=message):
            load_backbone(name)


@pytest.fixture
def converted(url_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", str(url_weights), "--output", "out/url", "--image-size=96"]) == 0
    return tmp_path / "out" / "url"


def test_converted_weights_keep_their_values_and_preprocessing(converted, url_tensors):
    backbone = load_backbone("out/url")
    assert digest(to_tensors(backbone)) == digest(url_tensors)
    assert backbone.preprocessing == Preprocessing(96, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "aligned")
    assert list(converted.parent.iterdir()) == [converted]


def test_convert_overwrites_nothing(url_weights, tmp_path, capsys):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert main(["convert", str(url_weights), "--output", str(tmp_path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "thesis.tex").read_text() == "years of work"


@pytest.mark.slow
def test_a_later_format_is_refused(converted):
    path = converted / "_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="format version 2, not 1; upgrade"):
        load_backbone(converted)


@pytest.mark.slow
def test_a_damaged_folder_is_refused(converted):
    largest = max((path for path in converted.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(ValueError, match="is damaged"):
        load_backbone(converted)


class Assorted(nnx.Module):
    """Holds arrays in every way that a user's module might."""

    def __init__(self, dropout_seed=0):
        rngs = nnx.Rngs(0)
        self.dense, self.embedding = nnx.Linear(3, 3, rngs=rngs), nnx.Embed(4, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout_seed))
        self.linen = nnx.bridge.ToNNX(linen.Sequential([linen.Dense(2), linen.LayerNorm()]), rngs=rngs)
        self.linen.lazy_init(jnp.ones((1, 3)))
        self.kernel, self.scale, self.weight = (nnx.Param(jnp.ones(2)) for _ in range(3))
        self.tree = nnx.Param({"first": jnp.ones(2), "rest": [jnp.ones(()), jnp.ones(1, jnp.bfloat16)]})
        self.bare = jnp.ones(2)
        self.key = jax.random.key(0)


def test_every_weight_of_a_users_module_reaches_the_digest():
    leaves, structure = jax.tree.flatten(Assorted())
    weights = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    variants = [structure.unflatten([x + 1 if i == j else x for j, x in enumerate(leaves)]) for i in weights]
    assert len({digest(to_tensors(module)) for module in [Assorted(), *variants]}) == 1 + 14
    assert digest(to_tensors(Assorted(dropout_seed=1))) == digest(to_tensors(Assorted()))


def test_a_config_decides_the_family_and_a_guess_is_logged(url_weights, tmp_path, caplog):
    caplog.set_level("INFO", "ifr_jax")
    (tmp_path / "renamed.safetensors").symlink_to(url_weights)
    assert load_backbone(tmp_path / "renamed.safetensors").facts.licence is None
    assert "it is taken for a ResNet-18 with the url stem, with Preprocessing(image_size=84" in caplog.text

    caplog.clear()
    config = {"architecture": "resnet18", "pretrained_cfg": {"license": "mit"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_backbone(tmp_path / "renamed.safetensors").facts.licence == "mit" and not caplog.text

    (tmp_path / "model.safetensors").symlink_to(url_weights)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_tiny_patch16_224"}))
    with pytest.raises(ValueError, match="no known architecture"):
        load_backbone(tmp_path)
