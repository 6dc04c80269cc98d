"""Other runtimes for a backbone, each as a function from normalised images [N, 3, size, size] to maps [N, P, C]."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.backbone_baseline import FoldedResNet
from benchmarks.speed.episode import torch_weights
from ifr_jax.backbones.contract import Backbone
from ifr_jax.runtime.devices import num_cores

Rival = Callable[[torch.Tensor], np.ndarray]


class _Tower(torch.nn.Module):
    """The image tower of a model from `transformers`. It gives the patch tokens and the embedding."""

    def __init__(self, hub_id: str, num_patches: int) -> None:
        super().__init__()
        model = transformers.AutoModel.from_pretrained(hub_id)
        self.model, self.num_patches = getattr(model, "vision_model", model), num_patches

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(images)
        return outputs.last_hidden_state[:, -self.num_patches :], outputs.pooler_output


def resnet_rivals(backbone: Backbone) -> dict[str, Rival]:
    network = torch.inference_mode()(FoldedResNet(torch_weights(backbone)))
    return {"PyTorch": lambda images: network(images).flatten(2).mT.numpy()}


def transformer_rivals(hub_id: str, backbone: Backbone) -> dict[str, Rival]:
    _, height, width, _ = backbone.output_shapes().maps.shape
    tower = _Tower(hub_id, height * width).eval()
    session = _exported(tower, backbone.preprocessing.image_size)
    return {
        "PyTorch": torch.inference_mode()(lambda images: tower(images)[0].numpy()),
        "ONNX Runtime": lambda images: session.run(None, {"images": images.contiguous().numpy()})[0],
    }


def _exported(network: torch.nn.Module, size: int) -> onnxruntime.InferenceSession:
    """Returns a session for any number of images, with all of the runtime's optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_cores()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        file, example = Path(folder) / "network.onnx", torch.zeros(2, 3, size, size)
        axes = {"images": {0: "N"}}
        torch.onnx.export(network, (example,), file, input_names=["images"], dynamic_axes=axes, dynamo=False)
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
