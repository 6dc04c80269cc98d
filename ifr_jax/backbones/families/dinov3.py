"""DINOv3's ViTs, as the `transformers` library saves them."""

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.image_processor import CLASS_DEFAULTS
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.transformer_configs import in_our_names, vit_architecture

# What the library assumes where the config is silent.
_CONFIG = {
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
_BIASED_LAYERS = {
    "query_bias": (".q",),
    "key_bias": (".k",),
    "value_bias": (".v",),
    "proj_bias": (".attn.proj",),
    "mlp_bias": (".gate_proj", ".up_proj", ".fc1", ".fc2"),
}


@register_family(
    "DINOv3 ViT (transformers)", config={"model_type": "dinov3_vit"}, tensor=r"(model\.)?layer\.0\.mlp\.up_proj\..*"
)
def read_dinov3(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONFIG, **stated}
        architecture = vit_architecture(
            config,
            layer_scale=True,
            positions="rotary",
            rotary_base=float(config["rope_theta"]),
            num_registers=config["num_register_tokens"],
            gated=config["use_gated_mlp"],
        )
        unbiased = [layer for key, layers in _BIASED_LAYERS.items() if not config.get(key, True) for layer in layers]
        tensors = in_our_names(weights.tensors, {} if architecture.gated else {"up_proj": "fc1"}, unbiased)
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["DINOv3ViT"]))
