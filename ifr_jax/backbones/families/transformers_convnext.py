"""ConvNeXt and ConvNeXt V2 as the `transformers` library saves them."""

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.image_processor import CLASS_DEFAULTS
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.renaming import rename
from ifr_jax.backbones.transformer_configs import activation_of

# What the library assumes where the config is silent.
_CONFIG = {
    "hidden_sizes": (96, 192, 384, 768),
    "depths": (3, 3, 9, 3),
    "patch_size": 4,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "layer_scale_init_value": 1e-6,
}

_NAMES = {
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


@register_family(
    "ConvNeXt and ConvNeXt V2 (transformers)",
    config={"model_type": "convnext(v2)?"},
    tensor=r"(convnext(v2)?\.)?encoder\.stages\.0\.layers\.0\.dwconv\.weight",
)
def read_convnext(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONFIG, **stated}
        is_second = config["model_type"] == "convnextv2"
        architecture = ConvNeXtArchitecture(
            widths=tuple(config["hidden_sizes"]),
            depths=tuple(config["depths"]),
            patch_size=config["patch_size"],
            activation=activation_of(config),
            layer_scale=not is_second and config["layer_scale_init_value"] > 0,
            response_norm=is_second,
            final_eps=float(config["layer_norm_eps"]),
        )
        named = rename(weights.tensors, _NAMES)
        tensors = {name: tensor.ravel() if ".grn." in name else tensor for name, tensor in named.items()}
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["ConvNext"]))
