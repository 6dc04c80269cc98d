"""Models as the `transformers` library saves them: ViT, DINOv2, DINOv3, CLIP, SigLIP, ResNet and ConvNeXt.

A reader renames the tensors, takes the architecture from `config.json`, and takes the preprocessing from the image
processor's config.
"""

import contextlib
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ifr_jax.backbones.checkpoints import join, rename
from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.families import Weights, check_config, register_family
from ifr_jax.backbones.hub import CONFIG, PREPROCESSOR_CONFIG, read_image_processor, read_licence, states_imagenet
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.models.layers import BlockDesign
from ifr_jax.backbones.models.resnet import NUM_STAGES, ResNetArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_choice, check_integer, first_line
from ifr_jax.storage.arrays import Tensors

Config = Mapping[str, Any]

# What the library assumes for each kind of model where `config.json` is silent.
_BASE_SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_VIT_DEFAULTS = _BASE_SIZES | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
_DINOV2_SHARED = _BASE_SIZES | {"image_size": 224, "mlp_ratio": 4, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
_DINOV2_DEFAULTS = {
    "dinov2": _DINOV2_SHARED | {"patch_size": 14},
    "dinov2_with_registers": _DINOV2_SHARED | {"patch_size": 16, "num_register_tokens": 4},
}
_DINOV3_DEFAULTS = {
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "num_register_tokens": 0,
    "use_gated_mlp": False,
    "key_bias": False,
}
CLIP_DEFAULTS = _BASE_SIZES | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SIGLIP_DEFAULTS = _BASE_SIZES | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CONVNEXT_DEFAULTS = {
    "hidden_sizes": (96, 192, 384, 768),
    "depths": (3, 3, 9, 3),
    "patch_size": 4,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "layer_scale_init_value": 1e-6,
}
CLIP_PROJECTION_WIDTH = 512

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": Preprocessing.mean, "image_std": Preprocessing.std}
_CLIP_PROCESSOR = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# What each class of image processor does where its config is silent. DINOv2 has no class, so these are its files'.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "Siglip": {"size": 224, "resample": 3, **_HALVES},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224, "resample": 3, **_HALVES},
    "DINOv3ViT": {"size": 224, "resample": 2, **_IMAGENET},
    "DINOv2": _CLIP_PROCESSOR | {"size": {"shortest_edge": 256}, **_IMAGENET},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256, "resample": 3, **_HALVES},
    "CLIP": _CLIP_PROCESSOR,
    "Bit": _CLIP_PROCESSOR,
}
_FILTERS = {2: "bilinear", 3: "bicubic"}
_BYTE_STEP = 1 / 255
_CONVNEXT_UNCROPPED_FROM = 384

# From the names in the library's files, and in its modules, to timm's.
_VIT_NAMES = {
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
_CLIP_VISION_NAMES = {r"^vision_model\.": "", r"^pre_layrnorm": "norm_pre", r"^visual_projection": "projection"}
_SIGLIP_VISION_NAMES = {
    r"^vision_model\.": "",
    r"^head\.layernorm": "head.norm",
    r"^head\.": "attn_pool.",
    r"in_proj_": "qkv.",
}
_MAX_CONVOLUTIONS_PER_BLOCK = 3
_RESNET_NAMES = {
    r"^resnet\.": "",
    r"^embedder\.embedder": "layer.0",
    **{rf"^encoder\.stages\.{index}\.layers": f"layer{index + 1}" for index in range(NUM_STAGES)},
    **{rf"layer\.{index}\.convolution": f"conv{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    **{rf"layer\.{index}\.normalization": f"bn{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_CONVNEXT_NAMES = {
    r"^(convnext(v2)?\.)?(encoder\.)?": "",
    r"^embeddings\.patch_embeddings": "stages.0.downsample.0.proj",
    r"^embeddings\.layernorm": "stages.0.downsample.1",
    r"downsampling_layer\.0": "downsample.0",
    r"downsampling_layer\.1": "downsample.1.proj",
    r"\.layers\.": ".blocks.",
    "^stages": "layers",
    "layernorm": "norm",
    "dwconv": "conv",
    "pwconv": "fc",
    "layer_scale_parameter": "ls.gamma",
}

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}
_DINOV3_BIASES = {
    "query_bias": (".q",),
    "key_bias": (".k",),
    "value_bias": (".v",),
    "proj_bias": (".attn.proj",),
    "mlp_bias": (".gate_proj", ".up_proj", ".fc1", ".fc2"),
}
_SWIGLU_STEP = 8
_VISION_TENSOR = r"(vision_model\.)?embeddings\.patch_embedding\.weight"
_TEXT_PREFIXES = ("text_model.", "text_projection.")
_UNUSED = ("logit_scale", "logit_bias", "position_ids")

_log = logging.getLogger(__name__)


@register_family("ViT (transformers)", config={"model_type": "vit"}, tensor=r"(vit\.)?embeddings\.cls_token")
def read_google_vit(weights: Weights) -> Checkpoint:
    """Reads the original ViT, which is also how DINO's is on the Hub."""
    with following_config(weights) as stated:
        config = {**_VIT_DEFAULTS, **stated}
        unbiased = () if config.get("qkv_bias", True) else (".q", ".k", ".v")
        tensors = in_our_names(weights.tensors, {r"^vit\.": ""}, unbiased)
        return Checkpoint(tensors, _vit_architecture(config), _facts(weights, "ViT"))


@register_family(
    "DINOv2, with or without registers (transformers)",
    config={"model_type": "|".join(_DINOV2_DEFAULTS)},
    tensor=r"(dinov2(_with_registers)?\.)?encoder\.layer\.0\.layer_scale1\.lambda1",
)
def read_dinov2(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_DINOV2_DEFAULTS[stated["model_type"]], **stated}
        config["intermediate_size"] = int(config["hidden_size"] * config["mlp_ratio"])
        has_registers = config["model_type"] == "dinov2_with_registers"
        registers = (
            {"num_registers": config["num_register_tokens"], "positions": "antialiased"} if has_registers else {}
        )
        architecture = _vit_architecture(config, layer_scale=True, **_swiglu(config), **registers)
        unbiased = () if config.get("qkv_bias", True) else (".q", ".k", ".v")
        tensors = in_our_names(weights.tensors, {r"^dinov2(_with_registers)?\.": ""}, unbiased)
        return Checkpoint(tensors, architecture, _facts(weights, "DINOv2"))


@register_family(
    "DINOv3 ViT (transformers)", config={"model_type": "dinov3_vit"}, tensor=r"(model\.)?layer\.0\.mlp\.up_proj\..*"
)
def read_dinov3(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_DINOV3_DEFAULTS, **stated}
        architecture = _vit_architecture(
            config,
            layer_scale=True,
            positions="rotary",
            rotary_base=float(config["rope_theta"]),
            num_registers=config["num_register_tokens"],
            gated=config["use_gated_mlp"],
        )
        unbiased = [layer for key, layers in _DINOV3_BIASES.items() if not config.get(key, True) for layer in layers]
        tensors = in_our_names(weights.tensors, {} if architecture.gated else {"up_proj": "fc1"}, unbiased)
        return Checkpoint(tensors, architecture, _facts(weights, "DINOv3ViT"))


@register_family("CLIP ViT (transformers)", config={"model_type": "clip(_vision_model)?"}, tensor=_VISION_TENSOR)
def read_clip(weights: Weights) -> Checkpoint:
    """An image tower that was saved without its projection gives the class token as its embedding."""
    with following_config(weights) as stated:
        tensors = in_our_names(tower_tensors(weights, "vision"), _CLIP_VISION_NAMES, unbiased=["patch_embed.proj"])
        tensors |= {"pos_embed": tensors["pos_embed"][None], "cls_token": tensors["cls_token"][None, None]}
        width = stated.get("projection_dim", CLIP_PROJECTION_WIDTH) if "projection.weight" in tensors else 0
        config = tower_config(stated, "vision", CLIP_DEFAULTS | {"image_size": 224, "patch_size": 32})
        architecture = _vit_architecture(config, pre_norm=True, projection_width=width)
        return Checkpoint(tensors, architecture, _facts(weights, "CLIP"))


@register_family("SigLIP (transformers)", config={"model_type": "siglip(_vision_model)?"}, tensor=_VISION_TENSOR)
def read_siglip(weights: Weights) -> Checkpoint:
    """Reads SigLIP, and SigLIP 2 at a fixed resolution."""
    with following_config(weights) as stated:
        config = tower_config(stated, "vision", SIGLIP_DEFAULTS | {"image_size": 224, "patch_size": 16})
        if not config.get("vision_use_head", True):
            raise InputError("it was saved without the layer that pools its tokens")
        pool = {name: weights.heads[name] for name in weights.heads if name.startswith("head.")}
        tensors = in_our_names({**tower_tensors(weights, "vision"), **pool}, _SIGLIP_VISION_NAMES)
        tensors["pos_embed"] = tensors["pos_embed"][None]
        architecture = _vit_architecture(config, class_token=False)
        return Checkpoint(tensors, architecture, _facts(weights, "Siglip"))


@register_family("ResNet (transformers)", config={"model_type": "resnet"}, tensor=r"(resnet\.)?embedder\.embedder\..*")
def read_transformers_resnet(weights: Weights) -> Checkpoint:
    """These models use ConvNeXt's image processor."""
    with following_config(weights) as config:
        tensors = rename(weights.tensors, _RESNET_NAMES)
        return Checkpoint(tensors, _resnet_architecture(config), _facts(weights, "ConvNext"))


@register_family(
    "ConvNeXt and ConvNeXt V2 (transformers)",
    config={"model_type": "convnext(v2)?"},
    tensor=r"(convnext(v2)?\.)?encoder\.stages\.0\.layers\.0\.dwconv\.weight",
)
def read_convnext(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONVNEXT_DEFAULTS, **stated}
        is_v2 = config["model_type"] == "convnextv2"
        architecture = ConvNeXtArchitecture(
            widths=tuple(config["hidden_sizes"]),
            depths=tuple(config["depths"]),
            patch_size=config["patch_size"],
            activation=_activation(config),
            layer_scale=not is_v2 and config["layer_scale_init_value"] > 0,
            response_norm=is_v2,
            final_eps=float(config["layer_norm_eps"]),
        )
        named = rename(weights.tensors, _CONVNEXT_NAMES)
        tensors = {name: tensor.ravel() if ".grn." in name else tensor for name, tensor in named.items()}
        return Checkpoint(tensors, architecture, _facts(weights, "ConvNext"))


@contextlib.contextmanager
def following_config(weights: Weights) -> Iterator[Config]:
    """Yields the model's config. A missing or unusable entry then becomes an error that names the folder."""
    folder = weights.path.parent
    check_config(weights.config, folder)
    if "model_type" not in weights.config:
        raise InputError(f"Weights from `transformers` need their {CONFIG}; put it in {folder}.")
    try:
        yield weights.config
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use the model in {folder} ({cause}); download or save it again.") from error


def tower_config(config: Config, tower: str, defaults: Config) -> Config:
    """Returns the "vision" or "text" part of a config, or all of one that describes a single tower."""
    stated = config.get(f"{tower}_config_dict") or config.get(f"{tower}_config")  # The first is an older name.
    is_single = config["model_type"].endswith(f"_{tower}_model")
    return {**defaults, **(config if is_single else stated or {})}


def tower_tensors(weights: Weights, tower: str) -> Tensors:
    """Reads the tensors of the "vision" or the "text" tower."""
    names = [name for name in weights.tensors if name.startswith(_TEXT_PREFIXES) == (tower == "text")]
    return {name: weights.tensors[name] for name in names if not name.endswith(_UNUSED)}


def in_our_names(tensors: Tensors, own: Mapping[str, str], unbiased: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Renames a transformer's tensors, by a family's `own` patterns first, and joins q, k and v into one layer.

    Layers whose new names end in one of `unbiased` get a bias of zeros.
    """
    named = dict(rename(rename(tensors, own), _VIT_NAMES))
    for name, tensor in list(named.items()):
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(unbiased)):
            named.setdefault(f"{layer}.bias", np.zeros(len(tensor), tensor.dtype))
    joined = join(join(named, ("q", "k", "v"), "qkv"), ("gate_proj", "up_proj"), "fc1")
    return {name: tensor for name, tensor in joined.items() if tensor.size}  # A model without registers has none.


def block_design(config: Config) -> BlockDesign:
    """Returns a transformer block's sizes, from the keys that every such config has."""
    for key in _BASE_SIZES:
        check_integer(key, config[key], minimum=1)
    if config["hidden_size"] % config["num_attention_heads"]:
        raise InputError("num_attention_heads does not divide hidden_size")
    return BlockDesign(
        width=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        eps=float(config["layer_norm_eps"]),
        activation=_activation(config),
    )


def _vit_architecture(config: Config, **own: Any) -> ViTArchitecture:
    """Returns the ViT that a config describes. `own` sets the fields that are particular to a family."""
    for key in ("patch_size", "image_size"):
        check_integer(key, config[key], minimum=1)
    grid_size, margin = divmod(config["image_size"], config["patch_size"])
    sizes = {"depth": config["num_hidden_layers"], "patch_size": config["patch_size"], "grid_size": grid_size}
    return ViTArchitecture(**block_design(config)._asdict() | sizes | own, grid_offset=0.0, margin=margin)


def _swiglu(config: Config) -> Config:
    """Returns the fields for a gated MLP, if there is one. With three matrices for two, it is two thirds as wide."""
    if not config.get("use_swiglu_ffn"):
        return {}
    width = _SWIGLU_STEP * math.ceil(2 * config["intermediate_size"] // 3 / _SWIGLU_STEP)
    return {"activation": "silu", "gated": True, "mlp_width": width}


def _resnet_architecture(config: Config) -> ResNetArchitecture:
    if config.get("hidden_act", "relu") != "relu":
        raise InputError(f"its hidden_act is {config['hidden_act']!r}, and only 'relu' is supported")
    if config.get("downsample_in_first_stage"):
        raise InputError("it sets downsample_in_first_stage, which is not supported")
    architecture = ResNetArchitecture(
        stem="imagenet",
        width=config["embedding_size"],
        block=config["layer_type"],
        depths=tuple(config["depths"]),
        strides_early=config["layer_type"] == "bottleneck" and bool(config.get("downsample_in_bottleneck")),
    )
    if tuple(config["hidden_sizes"]) != architecture.widths:
        raise InputError(f"its hidden_sizes are {config['hidden_sizes']}, and only {architecture.widths} are supported")
    return architecture


def _activation(config: Config) -> str:
    """Returns our name for the config's `hidden_act`."""
    check_choice("hidden_act", config["hidden_act"], _ACTIVATIONS)
    return _ACTIVATIONS[config["hidden_act"]]


def _facts(weights: Weights, usual_processor: str) -> Facts:
    """Returns the facts from a model's folder. `usual_processor` applies if its config names none that we know."""
    folder = weights.path.parent
    stated = read_image_processor(folder)
    class_name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(class_name))
    defaults = _PROCESSORS.get(kind, _PROCESSORS[usual_processor])
    processor = defaults | {key: value for key, value in stated.items() if value is not None}

    resized, cropped, keeps_aspect_ratio = _resizing(processor, defaults)
    interpolation = _FILTERS.get(processor["resample"], processor["resample"])
    preprocessing = Preprocessing(
        cropped, *_mean_and_std(processor), interpolation, cropped / resized, keeps_aspect_ratio
    )
    if not stated:
        _log.warning("%s has no %s, so %s is assumed.", folder, PREPROCESSOR_CONFIG, preprocessing)
    return Facts(preprocessing, saw_imagenet=states_imagenet(folder), licence=read_licence(folder))


def _resizing(processor: Config, defaults: Config) -> tuple[int, int, bool]:
    """Returns the side that a processor resizes to, the side that it crops, and whether it keeps the aspect ratio."""
    size, crops = processor["size"], processor.get("do_center_crop")
    if not processor.get("do_resize", True):
        # Its images come at the right size already. These are left alone, and any other must be brought to it.
        side = _side(processor["crop_size"] if crops else size)
        return side, side, False

    resized = cropped = _side(size)
    # A plain number is a square's side or the shortest edge, whichever the class's default is.
    keeps_aspect_ratio = _is_shortest_edge(defaults["size"] if isinstance(size, int) else size)
    if "crop_pct" in defaults:  # ConvNeXt's.
        keeps_aspect_ratio = cropped < _CONVNEXT_UNCROPPED_FROM
        resized = int(cropped / processor["crop_pct"]) if keeps_aspect_ratio else cropped
    return resized, _side(processor["crop_size"]) if crops else cropped, keeps_aspect_ratio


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
    """Returns the processor's mean and deviation, converted to apply to pixels from 0 to 1."""
    step = processor.get("rescale_factor", _BYTE_STEP) if processor.get("do_rescale", True) else 1
    white = step / _BYTE_STEP
    if not white > 0:
        raise InputError(f"its rescale_factor is {step}, not above 0")
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
    return tuple(np.full(3, mean) / white), tuple(np.full(3, std) / white)
