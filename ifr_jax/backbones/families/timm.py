"""Weights with the tensor names of timm, torchvision and the code of few-shot papers: ResNets, ViT, Swin and Conv-4.

These files often have no config, so a reader infers the architecture from the tensors, and the preprocessing from how
the checkpoint was saved.
"""

import dataclasses
import logging
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.checkpoints import rename
from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.families import Weights, register_family, unknown_architecture
from ifr_jax.backbones.hub import CONFIG, read_licence, states_imagenet
from ifr_jax.backbones.models.few_shot import NUM_BLOCKS, Conv4Architecture, ResNet12Architecture
from ifr_jax.backbones.models.resnet import NUM_STAGES, STEMS, ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_choice, first_line
from ifr_jax.storage.arrays import Tensors

DINO = Preprocessing(interpolation="bicubic", crop_fraction=224 / 256, keep_aspect_ratio=True)
FEWTURE = Preprocessing(crop_fraction=224 / 256)
FEWTURE_CIFAR_FS = dataclasses.replace(FEWTURE, mean=(0.5071, 0.4866, 0.4409), std=(0.2009, 0.1984, 0.2023))

# By the dataset that a pre-trained checkpoint's arguments name. DINO's and iBOT's name none.
_FEWTURE_DATASETS = {"miniimagenet": FEWTURE, "tieredimagenet": FEWTURE, "fc100": FEWTURE, "cifar_fs": FEWTURE_CIFAR_FS}

# From the keys of timm's config to the fields of `Preprocessing`.
_TIMM_VALUES = {"mean": "mean", "std": "std"}
_TIMM_RESIZING = {"interpolation": "interpolation", "crop_pct": "crop_fraction"}
_KEEPS_ASPECT_RATIO = {"center": True, "squash": False}  # By timm's `crop_mode`.
_HARMLESS_ARGUMENTS = r"in_chans|num_classes|\w*drop_\w*rate"

_STEM_TENSOR = r"(4\.0\.)?bn1\..*"

_TORCHVISION = Preprocessing(crop_fraction=224 / 256, keep_aspect_ratio=True, rounds_as_timm=True)

# A ResNet is often cut from its classifier by `nn.Sequential(*children)`, which numbers its parts.
_SEQUENTIAL_NAMES = {r"^0\.": "conv1.", r"^1\.": "bn1."} | {rf"^{4 + i}\.": f"layer{1 + i}." for i in range(NUM_STAGES)}

# Others, such as resnetaa50 and resnetblur18, have the very same tensors but compute something else.
_PLAIN_NAME = re.compile(r"(?:tv_|ssl_|swsl_|ig_|gluon_|wide_)?(?:resnet|resnext)(\d+)(?:_2|_v1b|_\d+x\d+d)?")

# Of timm's `model_args`: those that show in the tensors or leave the maps alone, and the values that others may have.
_RESNET_FREE_ARGUMENTS = "layers|channels|cardinality|base_width|global_pool|zero_init_last"
_RESNET_USUAL_ARGUMENTS = {
    "output_stride": 32,
    "act_layer": "relu",
    "aa_layer": None,
    "avg_down": False,
    "stem_type": "",
}

# Tensors show neither the heads nor whether the last blocks are missing, so a config or the usual sizes must.
_LARGE_WIDTH, _LARGE_DEPTH = 1024, 24
_USUAL_WIDTHS = (192, 384, 768, _LARGE_WIDTH)
_HEAD_WIDTH, _MLP_RATIO = 64, 4
_FIRST_MLP = "blocks.0.mlp.fc1.weight"

# Of timm's `model_args`: those that are followed or show in the tensors, and the values that others may have.
_VIT_FREE_ARGUMENTS = "num_heads|img_size|patch_size|embed_dim|depth|mlp_ratio|init_values|dynamic_img_size|\\w+_init"
_VIT_USUAL_ARGUMENTS = {
    "global_pool": "token",
    "class_token": True,
    "qkv_bias": True,
    "act_layer": "gelu",
    "reg_tokens": 0,
    "no_embed_class": False,
    "pre_norm": False,
}

_RESNET12_NAMES = {rf"^layer{index + 1}(\.0)?\.": f"blocks.{index}." for index in range(NUM_BLOCKS)}
_CONV4_NAMES = {r"^(\d)\.0\.": r"blocks.\1.conv1.", r"^(\d)\.1\.": r"blocks.\1.bn1."}

_log = logging.getLogger(__name__)


@register_family(
    "ResNet, Wide ResNet and ResNeXt (timm, torchvision, URL)",
    config={"architecture": r"(?!vit_).*resne[xs]?t.*"},
    tensor=_STEM_TENSOR,
)
def read_resnet(weights: Weights) -> Checkpoint:
    """Reads a ResNet. URL's was trained on a benchmark's training classes alone."""
    arguments = _model_args(weights, _RESNET_FREE_ARGUMENTS, _RESNET_USUAL_ARGUMENTS)
    tensors = rename(weights.tensors, _SEQUENTIAL_NAMES)
    try:
        num_layers = _stated_depth(weights.config, arguments)
        architecture = _resnet_architecture(tensors)
        if num_layers not in (None, architecture.num_layers):
            raise InputError(f"The tensors are those of a {architecture}, which is not what the config names.")
    except InputError as error:
        raise InputError(f"{error} {unknown_architecture(weights)}") from None

    is_urls = architecture.stem == "url"
    has_own_resizing = is_urls or architecture == ResNetArchitecture("imagenet")
    saw_imagenet = False if is_urls else states_imagenet(weights.path.parent)
    facts = Facts(architecture.default_preprocessing() if has_own_resizing else _TORCHVISION, saw_imagenet)
    facts = _with_timm_config(facts, weights, with_resizing=not has_own_resizing)
    return Checkpoint(tensors, architecture, facts)


@register_family("ViT (FewTURE, DINO, iBOT, timm)", config={"architecture": "(vit|deit)_.*"}, tensor="pos_embed")
def read_vit(weights: Weights) -> Checkpoint:
    tensors, arguments = weights.tensors, _model_args(weights, _VIT_FREE_ARGUMENTS, _VIT_USUAL_ARGUMENTS)
    match [tensors[name].shape for name in ("patch_embed.proj.weight", "pos_embed") if name in tensors]:
        case [(width, 3, patch_size, _), (1, length, _)] if patch_size and length:
            architecture = ViTArchitecture(
                width=width,
                depth=arguments.get("depth", _LARGE_DEPTH if width == _LARGE_WIDTH else ViTArchitecture.depth),
                num_heads=arguments["num_heads"] if "num_heads" in arguments else _usual_heads(weights, width),
                mlp_width=len(tensors[_FIRST_MLP]) if _FIRST_MLP in tensors else _MLP_RATIO * width,
                patch_size=patch_size,
                grid_size=math.isqrt(length - 1),
                layer_scale="blocks.0.ls1.gamma" in tensors,
            )
            return Checkpoint(tensors, architecture, _transformer_facts(weights))
    raise unknown_architecture(weights)


@register_family("Swin-Tiny (FewTURE, iBOT)", tensor=r"layers\.0\.blocks\.0\.attn\.relative_position_bias_table")
def read_swin(weights: Weights) -> Checkpoint:
    return Checkpoint(weights.tensors, SwinArchitecture(), _transformer_facts(weights))


@register_family("ResNet-12 (MetaOptNet, RFS, FEAT, Meta-Baseline)", tensor=r"layer4(\.0)?\.conv3\.weight")
def read_resnet12(weights: Weights) -> Checkpoint:
    """Reads a ResNet-12. A ResNet-50 has the marking tensor too, so a file with a stem goes to `read_resnet`."""
    if any(re.fullmatch(_STEM_TENSOR, name) for name in weights.tensors):
        return read_resnet(weights)
    tensors = rename(weights.tensors, _RESNET12_NAMES)
    architecture = ResNet12Architecture(*_block_sizes(tensors, weights))
    return Checkpoint(tensors, architecture, Facts(architecture.default_preprocessing()))


@register_family("Conv-4 (Prototypical Networks)", tensor=r"3\.1\.running_mean")
def read_conv4(weights: Weights) -> Checkpoint:
    """Reads a Conv-4. Our convolutions have no bias, so each bias is folded into the batch norm that follows."""
    tensors = dict(rename(weights.tensors, _CONV4_NAMES))
    architecture = Conv4Architecture(*_block_sizes(tensors, weights))
    for index in range(NUM_BLOCKS):
        bias, mean = f"blocks.{index}.conv1.bias", f"blocks.{index}.bn1.running_mean"
        if bias in tensors and mean in tensors and tensors[mean].shape == tensors[bias].shape:
            tensors[mean] = tensors[mean] - tensors.pop(bias)
    return Checkpoint(tensors, architecture, Facts(architecture.default_preprocessing()))


def _resnet_architecture(tensors: Tensors) -> ResNetArchitecture:
    """Infers a ResNet's architecture from its tensors. The first kernel's size tells URL's stem from ImageNet's."""
    width, _, _, kernel_size = _kernel_shape(tensors, "conv1")
    stem = "url" if kernel_size == STEMS["url"].kernel_size else "imagenet"
    depths = tuple(
        sum(bool(re.fullmatch(rf"layer{stage + 1}\.\d+\.conv2\.weight", name)) for name in tensors)
        for stage in range(NUM_STAGES)
    )
    if "layer1.0.conv3.weight" not in tensors:
        return ResNetArchitecture(stem, width, "basic", depths)
    inner, per_group, _, _ = _kernel_shape(tensors, "layer1.0.conv2")
    return ResNetArchitecture(stem, width, "bottleneck", depths, widening=inner // width, groups=inner // per_group)


def _kernel_shape(tensors: Tensors, layer: str) -> tuple[int, ...]:
    kernel = tensors.get(f"{layer}.weight")
    if kernel is None or kernel.ndim != 4 or not kernel.size:
        raise InputError(f"A plain ResNet has a convolution {layer}.weight.")
    return kernel.shape


def _stated_depth(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> int | None:
    """Returns the 50 of timm's `resnet50`, or None if no depth is stated. Refuses a variant such as `resnet50d`."""
    if "architecture" not in config:
        return None
    name = _PLAIN_NAME.fullmatch(str(config["architecture"]))
    if name is None:
        raise InputError(f"timm's {config['architecture']} is not a plain ResNet.")
    return None if "layers" in arguments else int(name[1])


def _usual_heads(weights: Weights, width: int) -> int:
    remedy = f'put {{"architecture": "vit_own", "model_args": {{"num_heads": N}}}} in a {CONFIG} beside it'
    if width not in _USUAL_WIDTHS:
        raise InputError(f"For a ViT of width {width}, {remedy}. {unknown_architecture(weights)}")
    if not weights.config:
        message = "No %s says how many heads %s has, so it is given %d. For another number, %s."
        _log.info(message, CONFIG, weights.path, width // _HEAD_WIDTH, remedy)
    return width // _HEAD_WIDTH


def _block_sizes(tensors: Tensors, weights: Weights) -> tuple[tuple[int, ...], bool]:
    """Returns the blocks' widths, and whether the first reads one channel."""
    kernels = [f"blocks.{index}.conv1.weight" for index in range(NUM_BLOCKS)]
    if not all(name in tensors and tensors[name].ndim == 4 for name in kernels):
        raise unknown_architecture(weights)
    return tuple(len(tensors[name]) for name in kernels), tensors[kernels[0]].shape[1] == 1


def _transformer_facts(weights: Weights) -> Facts:
    """Returns a ViT's or a Swin's facts, by whose checkpoint it is: FewTURE's, or DINO's, iBOT's or timm's."""
    dataset = str(getattr(weights.extras.get("args"), "dataset", None))
    if "params" in weights.extras:
        facts = Facts(FEWTURE, temperature=_temperature(weights))
    elif dataset in _FEWTURE_DATASETS:
        facts = Facts(_FEWTURE_DATASETS[dataset])
    elif "teacher" in weights.extras and "args" not in weights.extras:
        _log.warning(
            "%s has a teacher but no args, so it is taken for one of FewTURE's downloads, with %s. "
            "If it was trained on CIFAR-FS or by other code, set the preprocessing.",
            weights.path,
            FEWTURE,
        )
        facts = Facts(FEWTURE)
    else:
        facts = Facts(DINO, states_imagenet(weights.path.parent))
    return _with_timm_config(facts, weights, with_resizing=True)


def _model_args(weights: Weights, free: str, usual: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config's `model_args`, and refuses any that would change the network in a way that we cannot.

    Those whose names match `free` may have any value. Any other must have the value that `usual` gives it.
    """
    arguments, config = weights.config.get("model_args") or {}, weights.path.with_name(CONFIG)
    if not isinstance(arguments, Mapping):
        raise InputError(f"The model_args in {config} are {arguments!r}; they must map names to values.")
    for key, value in arguments.items():
        if not (re.fullmatch(f"{free}|{_HARMLESS_ARGUMENTS}", key) or (key, value) in usual.items()):
            raise InputError(f"{config} sets {key} to {value!r}, which cannot be followed; use a model without it.")
    return arguments


def _with_timm_config(facts: Facts, weights: Weights, with_resizing: bool) -> Facts:
    """Overrides the facts with timm's `pretrained_cfg`: mean, deviation and licence, and optionally the resizing."""
    settings = weights.config.get("pretrained_cfg", {})
    names = _TIMM_VALUES | _TIMM_RESIZING if with_resizing else _TIMM_VALUES
    try:
        fields: dict[str, Any] = {field: settings[key] for key, field in names.items() if key in settings}
        if with_resizing and "input_size" in settings:
            fields["image_size"] = settings["input_size"][-1]
        if with_resizing and "crop_mode" in settings:
            check_choice("crop_mode", settings["crop_mode"], _KEEPS_ASPECT_RATIO)
            fields["keep_aspect_ratio"] = _KEEPS_ASPECT_RATIO[settings["crop_mode"]]
        preprocessing = dataclasses.replace(facts.preprocessing, **fields)
        licence = str(settings["license"]) if "license" in settings else None
    except (LookupError, TypeError, ValueError) as error:
        config = weights.path.with_name(CONFIG)
        raise InputError(f"Cannot read {config} ({first_line(error)}); download it again.") from error
    if licence is None and weights.config:
        licence = read_licence(weights.path.parent)
    return dataclasses.replace(facts, preprocessing=preprocessing, licence=licence)


def _temperature(weights: Weights) -> float | None:
    """Returns the temperature in a checkpoint of FewTURE's, which saves tau and not its logarithm."""
    tau = weights.extras.get("temp_sim")
    if tau is None:
        return None
    if not (isinstance(tau, numbers.Real) and 0 < float(tau) < math.inf):
        raise InputError(f"temp_sim in {weights.path} is {tau!r}; it must be a positive number, or left out.")
    return float(tau)
