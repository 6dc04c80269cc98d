"""ResNets, Wide ResNets and ResNeXts with the tensor names of timm, torchvision and URL."""

import re
from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.family import Weights, register_family, unknown_architecture
from ifr_jax.backbones.models.resnet import NUM_STAGES, STEMS, ResNetArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.recognition import apply_timm_config, timm_arguments
from ifr_jax.backbones.renaming import rename
from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors

STEM_TENSOR = r"(4\.0\.)?bn1\..*"

_TORCHVISION = Preprocessing(crop_fraction=224 / 256, keep_aspect_ratio=True, rounds_as_timm=True)

# A ResNet is often cut from its classifier by `nn.Sequential(*children)`, which numbers its parts.
_CHILDREN = {r"^0\.": "conv1.", r"^1\.": "bn1."} | {rf"^{4 + i}\.": f"layer{1 + i}." for i in range(NUM_STAGES)}

# Others, such as resnetaa50 and resnetblur18, have the very same tensors but compute something else.
_PLAIN_NAME = re.compile(r"(?:tv_|ssl_|swsl_|ig_|gluon_|wide_)?(?:resnet|resnext)(\d+)(?:_2|_v1b|_\d+x\d+d)?")

# Of timm's `model_args`: those that show in the tensors or leave the maps alone, and the values that others may have.
_FREE_ARGUMENTS = "layers|channels|cardinality|base_width|global_pool|zero_init_last"
_USUAL_ARGUMENTS = {"output_stride": 32, "act_layer": "relu", "aa_layer": None, "avg_down": False, "stem_type": ""}


@register_family(
    "ResNet, Wide ResNet and ResNeXt (timm, torchvision, URL)",
    config={"architecture": r"(?!vit_).*resne[xs]?t.*"},
    tensor=STEM_TENSOR,
)
def read_resnet(weights: Weights) -> Checkpoint:
    """URL's network was trained on a benchmark's classes, and all others on ImageNet."""
    arguments = timm_arguments(weights, _FREE_ARGUMENTS, _USUAL_ARGUMENTS)
    tensors = rename(weights.tensors, _CHILDREN)
    try:
        num_layers = _stated_layers(weights.config, arguments)
        architecture = _architecture(tensors)
        if num_layers not in (None, architecture.num_layers):
            raise InputError(f"The tensors are those of a {architecture}, which is not what the config names.")
    except InputError as error:
        raise InputError(f"{error} {unknown_architecture(weights)}") from None

    is_urls = architecture.stem == "url"
    has_own_resizing = is_urls or architecture == ResNetArchitecture("imagenet")
    facts = Facts(architecture.default_preprocessing() if has_own_resizing else _TORCHVISION, saw_imagenet=not is_urls)
    facts = apply_timm_config(facts, weights, with_resizing=not has_own_resizing)
    return Checkpoint(tensors, architecture, facts)


def _stated_layers(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> int | None:
    """Returns the depth in timm's name for the model, if that holds. Refuses a variant that computes something else."""
    if "architecture" not in config:
        return None
    name = _PLAIN_NAME.fullmatch(str(config["architecture"]))
    if name is None:
        raise InputError(f"timm's {config['architecture']} is not a plain ResNet.")
    return None if "layers" in arguments else int(name[1])


def _architecture(tensors: Tensors) -> ResNetArchitecture:
    """The first kernel's size tells URL's stem from ImageNet's."""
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
