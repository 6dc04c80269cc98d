"""What an image processor of the `transformers` library does, as a `Preprocessing`.

What all models that the `transformers` library saved have in common: their two configs.

What the configs and tensor names of all the `transformers` library's ViTs and text towers share.

Models with an image tower and a text tower, each of which is read without the other.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.backbones.checkpoints import join, rename
from ifr_jax.backbones.contract import Facts
from ifr_jax.backbones.families import Weights, check_config
from ifr_jax.backbones.hub import CONFIG, PREPROCESSOR_CONFIG, read_image_processor, read_licence
from ifr_jax.backbones.models.layers import BlockDesign, TextArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_choice, check_integer, first_line
from ifr_jax.storage.arrays import Tensors

_FILTERS = {2: "bilinear", 3: "bicubic"}
_BYTE_STEP = 1 / 255
_CONVNEXT_UNCROPPED_FROM = 384

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}

# What each class of processor does where its config is silent.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "Siglip": {"size": 224, "resample": 3, **_HALVES},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224, "resample": 3, **_HALVES},
    "DINOv3ViT": {"size": 224, "resample": 2, "image_mean": Preprocessing.mean, "image_std": Preprocessing.std},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256, "resample": 3, **_HALVES},
    "CLIP": _CLIP,
    "Bit": _CLIP,
}


class _Resizing(NamedTuple):
    resized_side: int
    cropped_side: int
    keep_aspect_ratio: bool


def follow_processor(settings: Mapping[str, Any], family_defaults: Mapping[str, Any]) -> Preprocessing:
    """Returns what a processor does. The family's defaults stand in for those of a class that is not named or known.

    Defaults whose `size` has a `shortest_edge` make a plain number mean that too, and those with a `crop_pct` are
    ConvNeXt's.
    """
    defaults = CLASS_DEFAULTS.get(_class_name(settings), family_defaults)
    processor = {**defaults, **{key: value for key, value in settings.items() if value is not None}}
    resizing = _resizing(processor, defaults)
    mean, std = _mean_and_std(processor)
    return Preprocessing(
        image_size=resizing.cropped_side,
        mean=mean,
        std=std,
        interpolation=_FILTERS.get(processor["resample"], processor["resample"]),
        crop_fraction=resizing.cropped_side / resizing.resized_side,
        keep_aspect_ratio=resizing.keep_aspect_ratio,
    )


def _class_name(settings: Mapping[str, Any]) -> str:
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    return re.sub("(ImageProcessor|FeatureExtractor).*", "", str(name))


def _resizing(processor: Mapping[str, Any], defaults: Mapping[str, Any]) -> _Resizing:
    size, crops = processor["size"], processor.get("do_center_crop")
    if not processor.get("do_resize", True):
        # Its images come at the right size already. These are left alone, and any other must be brought to it.
        side = _side(processor["crop_size"] if crops else size)
        return _Resizing(side, side, keep_aspect_ratio=False)

    side = _side(size)
    resizing = _Resizing(side, side, _is_shortest_edge(defaults["size"] if isinstance(size, int) else size))
    if "crop_pct" in defaults:
        is_cropped = side < _CONVNEXT_UNCROPPED_FROM
        resizing = _Resizing(int(side / processor["crop_pct"]) if is_cropped else side, side, is_cropped)
    return resizing._replace(cropped_side=_side(processor["crop_size"])) if crops else resizing


def _is_shortest_edge(size: Any) -> bool:
    return isinstance(size, dict) and size.get("shortest_edge") is not None


def _side(size: Any) -> int:
    if _is_shortest_edge(size):
        if size.get("longest_edge") is not None:
            raise InputError("its images are resized within a longest_edge, not to a square")
        size = size["shortest_edge"]
    if isinstance(size, dict):
        size = [size["height"], size["width"]]
    height, width = size if isinstance(size, list | tuple) else (size, size)
    check_integer("size", height, minimum=1)
    if height != width:
        raise InputError(f"its images are {height} x {width}, not square")
    return height


def _mean_and_std(processor: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns both for pixels from 0 to 1, whatever the scale of the processor's own."""
    step = processor.get("rescale_factor", _BYTE_STEP) if processor.get("do_rescale", True) else 1
    white = step / _BYTE_STEP
    if not white > 0:
        raise InputError(f"its rescale_factor is {step}, not above 0")
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
    return tuple(np.full(3, mean) / white), tuple(np.full(3, std) / white)


_log = logging.getLogger(__name__)


@contextlib.contextmanager
def following_config(weights: Weights) -> Iterator[Mapping[str, Any]]:
    """Yields the model's config. A fault in following it becomes an error that names the folder and the cause."""
    folder = weights.path.parent
    check_config(weights.config, folder)
    if "model_type" not in weights.config:
        raise InputError(f"Weights from `transformers` need their {CONFIG}; put it in {folder}.")
    try:
        yield weights.config
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use the model in {folder} ({cause}); download or save it again.") from error


def pretrained_facts(weights: Weights, processor_defaults: Mapping[str, Any]) -> Facts:
    """Returns the facts, given what the family's usual image processor does where a config is silent."""
    folder = weights.path.parent
    settings = read_image_processor(folder)
    preprocessing = follow_processor(settings, processor_defaults)
    if not settings:
        _log.warning("%s has no %s, so %s is assumed.", folder, PREPROCESSOR_CONFIG, preprocessing)
    return Facts(preprocessing, saw_imagenet=True, licence=read_licence(folder))


Config = Mapping[str, Any]

BASE_SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
"""Those of ViT-Base, which most configs leave out."""

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}

# From the names in the library's files, and in its modules, to timm's.
_NAMES = {
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"^embeddings\.patch_embeddings?(\.projection)?": "patch_embed.proj",
    r"^embeddings\.position_embedding(s|\.weight)": "pos_embed",
    r"^embeddings\.(cls_token|class_embedding)": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^(post_layernorm|final_layer_norm|layernorm)\.": "norm.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(attention\.attention|attention|self_attn)\.": ".attn.",
    r"\.attn\.(output\.dense|out_proj|o_proj)\.": ".attn.proj.",
    r"\.attn\.([qkv])(_proj|uery|ey|alue)\.": r".attn.\1.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.down_proj|mlp\.weights_out)\.": ".mlp.fc2.",
    r"\.mlp\.weights_in\.": ".mlp.fc1.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}


def activation_of(config: Config) -> str:
    """Returns our name for the config's `hidden_act`."""
    check_choice("hidden_act", config["hidden_act"], _ACTIVATIONS)
    return _ACTIVATIONS[config["hidden_act"]]


def block_design(config: Config) -> BlockDesign:
    """Reads the keys that every one of these configs has."""
    for key in BASE_SIZES:
        check_integer(key, config[key], minimum=1)
    if config["hidden_size"] % config["num_attention_heads"]:
        raise InputError("num_attention_heads does not divide hidden_size")
    return BlockDesign(
        width=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        eps=float(config["layer_norm_eps"]),
        activation=activation_of(config),
    )


def vit_architecture(config: Config, **own: Any) -> ViTArchitecture:
    """Returns what the config describes, with a family's own fields."""
    for key in ("patch_size", "image_size"):
        check_integer(key, config[key], minimum=1)
    grid_size, margin = divmod(config["image_size"], config["patch_size"])
    sizes = {"depth": config["num_hidden_layers"], "patch_size": config["patch_size"], "grid_size": grid_size}
    return ViTArchitecture(**block_design(config)._asdict() | sizes | own, grid_offset=0.0, margin=margin)


def in_our_names(tensors: Tensors, own: Mapping[str, str], unbiased: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Renames tensors by a family's own patterns and the shared ones, and joins the layers that lie side by side.

    Layers whose new names end in one of `unbiased` get a bias of zeros.
    """
    named = dict(rename(rename(tensors, own), _NAMES))
    for name, tensor in list(named.items()):
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(unbiased)):
            named.setdefault(f"{layer}.bias", np.zeros(len(tensor), tensor.dtype))
    joined = join(join(named, ("q", "k", "v"), "qkv"), ("gate_proj", "up_proj"), "fc1")
    return {name: tensor for name, tensor in joined.items() if tensor.size}  # A model without registers has none.


VISION_TENSOR = r"(vision_model\.)?embeddings\.patch_embedding\.weight"
TEXT_NAMES = {r"^text_model\.": "", r"^embeddings\.token_embedding\.weight": "token_embed"}

_TEXT = ("text_model.", "text_projection.")
_UNUSED = ("logit_scale", "logit_bias", "position_ids")


class TextCheckpoint(NamedTuple):
    """A text tower's tensors, under the names of its layers."""

    tensors: Tensors
    architecture: TextArchitecture


TextReader = Callable[[Weights], TextCheckpoint]

TEXT_READERS: dict[str, TextReader] = {}
"""By the config's `model_type`."""


def register_text_tower(model_type: str) -> Callable[[TextReader], TextReader]:
    """Returns a decorator for the function that reads such a model's text tower."""

    def add(read: TextReader) -> TextReader:
        TEXT_READERS[model_type] = read
        return read

    return add


def tower_config(config: Config, tower: str, defaults: Config) -> Config:
    """Returns the "vision" or "text" part of a config, or all of one that describes a single tower."""
    stated = config.get(f"{tower}_config_dict") or config.get(f"{tower}_config")  # The first is an older name.
    is_single = config["model_type"].endswith(f"_{tower}_model")
    return {**defaults, **(config if is_single else stated or {})}


def tower_tensors(weights: Weights, tower: str) -> Tensors:
    """Reads the tensors of the "vision" or the "text" tower."""
    names = [name for name in weights.tensors if name.startswith(_TEXT) == (tower == "text")]
    return {name: weights.tensors[name] for name in names if not name.endswith(_UNUSED)}


def text_architecture(config: Config, **own: Any) -> TextArchitecture:
    """Returns what a text tower's config describes, with a family's own fields."""
    sizes = config["num_hidden_layers"], config["vocab_size"], config["max_position_embeddings"]
    return TextArchitecture(block_design(config), *sizes, **own)
