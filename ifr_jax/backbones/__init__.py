"""Frozen Flax networks from images to features, and what a new one is made of.

`ifr_jax.load_backbone` loads one. Every method runs on every backbone, except that `tsa` and `copa_tsa` need 3 x 3
convolutions without groups, and `dipa` needs a ViT.

## Names and licences

| Name | Hub id | Licence on its card |
|---|---|---|
| `fast` | `timm/resnet18.a1_in1k` | Apache 2.0 |
| `accurate` | `facebook/dinov2-small` | Apache 2.0 |
| `best` | `google/siglip-base-patch16-224` | Apache 2.0 |

Under these names a network sees the whole image, squeezed into a square. Under its Hub id it keeps its own crop. Either
way it is pinned to the commit that was tested; if that cannot be had, the main branch is used, with a warning. A local
backbone with such a name takes precedence.

A saved classifier contains its backbone's weights, so their licence applies to it.

## Quick forms

`accurate` and `best` may end in a form.

| Form | What it computes |
|---|---|
| `:exact` | The published network |
| `:rounded` | The same, with products in bfloat16 if the processor has AVX-512's instructions for them |
| `:quick` | That too. At 224 pixels or more, `accurate` also merges 16 patches into 7 from its seventh block on |

A name alone means `:rounded` in a classifier that fits Pyramid, and `:exact` everywhere else. Merging costs about a
point of accuracy, so it must be asked for. A saved backbone or classifier keeps its form on any machine, and
`backbone.exact()` undoes it. Only the exact form can be trained, or tuned by a method.

## Families

| Architecture | Saved by | Embedding | Checked on |
|---|---|---|---|
| ResNet | timm, torchvision, `transformers`, URL | The mean of the maps | Real weights |
| Wide ResNet, ResNeXt | timm, torchvision | The mean of the maps | Random weights |
| ConvNeXt, ConvNeXt V2 | `transformers` | That mean, through a norm | Random weights |
| ResNet-12 | MetaOptNet, RFS, FEAT, Meta-Baseline | The mean of the maps | Random weights |
| Conv-4 | Prototypical Networks | All the maps, flattened | Random weights |
| ViT | `transformers` | The class token | Real weights |
| ViT | FewTURE, DINO, iBOT, timm | The class token | Random weights |
| DINOv2, with or without registers | `transformers` | The class token | Real weights; random for SwiGLU |
| DINOv3's ViTs | `transformers` | The class token | Random weights |
| SigLIP, with its text tower | `transformers` | Pooled by attention | Real weights |
| CLIP's ViTs, with their text towers | `transformers` | The projected class token | Random weights |
| Swin-Tiny | FewTURE, iBOT | The mean of the maps | Random weights |

No published checkpoint has been tried where the table says "random". Anything else is refused, including distilled
DeiT, variants such as `resnet50d`, and ConvNeXt, CLIP, SigLIP and Swin as timm saves them.

Image sizes run from 16 to 1024. A ViT takes multiples of its patch size, Swin multiples of 32, and ConvNeXt 32 or more.
At another size than its own, a ViT's position embeddings are resized as `transformers` does it for its weights, and as
FewTURE does for all others; timm's resizing is not reproduced. Nor is the maximum that FEAT's Conv-4 ends with.

## Where weights come from

- **A Hub id** may end in `@` and a branch, tag or commit. Once downloaded it loads offline, and the Hub is not asked
  for updates. A gated model needs `hf auth login`.
- **A model's folder** holds `model.safetensors` or `pytorch_model.bin`, whole or in shards.
- **A safetensors file** has PyTorch's names and layout.
- **A PyTorch checkpoint** needs the `torch` extra. It is read by the `weights_only` loader, and no code from it
  is run. Other objects beside the tensors, such as paths and configs, are passed over.
- **A folder from `ifr convert`** needs neither PyTorch nor a connection. The work folder of `ifr train` loads as its
  best backbone.

A `config.json` beside the weights says which architecture they are, and those from `transformers` must have one.
Otherwise it is guessed from the tensors, and the log says what was assumed. Tensors do not show a ViT's heads, so each
is 64 channels wide unless timm's `model_args` give `num_heads`. Its depth is likewise 12, or 24 at a width of 1024.

A checkpoint's weights are those under the first of `params`, `teacher`, `state_dict`, `model` and `embedding`; or under
its only entry with tensors; or all of it. FewTURE's are known as its own only inside its checkpoints, which also give
their temperature and their dataset. Saved bare they load as DINO's do, so use `ifr convert` for a smaller file.

Prefixes such as `module.` and `backbone.` are dropped, and so are classifiers and mask tokens. A warning names any
tensors that lie outside the network's prefix. A file with several networks is refused, and so is any tensor that is
missing, unexpected, of the wrong shape or not finite. So is a LoRA adapter that has not been merged.

## Each family's preprocessing

| Weights | Resizing | Mean and deviation |
|---|---|---|
| timm's and torchvision's ResNet-18 | To 168 x 168, bilinear | ImageNet's, or as configured |
| Their other ResNets | As configured, or shorter side to 256 and the central 224 | The same |
| ResNet-12, Conv-4 | To 84 x 84, bilinear | ImageNet's; the papers' code varies |
| URL's ResNet | To 84 x 84, aligned | 0.5 and 0.5 |
| FewTURE | To 256 x 256, bilinear, then the central 224 | ImageNet's; CIFAR's if it names CIFAR-FS |
| DINO, iBOT, a bare ViT | Shorter side to 256, bicubic, then the central 224 | ImageNet's |
| timm's ViT | As `config.json` says | As that says |
| `transformers` | As `preprocessor_config.json` says | As that says |

Pillow does the resizing, so a processor that uses torchvision, as DINOv3's does, gives slightly different pixels.

## Pooling

Many methods read one vector for each image, and `pooling` says which. With "embedding" it is the network's own, as in
the table above. With "mean" it is the mean of the maps. IFR, FewTURE and Pyramid do not depend on it. A method that is
given maps directly takes their mean, so give it `backbone.outputs(images)` to use the setting.

Stored work keeps the pooling that it began with.

## Several backbones as one

Names or paths joined by `+`, as in `accurate+best`, are used together, each with its own preprocessing. A path that
exists keeps any `+` in it. Their pooled vectors lie side by side, each of unit length. So do their maps, on the
coarsest of their grids. Pyramid reads every member's groups, and weighs them on the support. In Python such a backbone
takes a tuple of arrays, which its `preprocessing` makes. It cannot be trained, or tuned by a method.
"""

import ifr_jax.backbones.families.timm  # Importing these registers the built-in families and networks.
import ifr_jax.backbones.families.transformers
import ifr_jax.backbones.joint  # noqa: F401
from ifr_jax.backbones.contract import Architecture, Backbone, Checkpoint, Facts
from ifr_jax.backbones.families import Weights, register_family
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs, Stage

__all__ = [
    "Architecture",
    "Backbone",
    "Checkpoint",
    "Facts",
    "Outputs",
    "Stage",
    "Weights",
    "register_family",
    "register_network",
]
