"""The accuracy and speed of backbones, alone and beside other runtimes: `python -m benchmarks.backbones NAME`."""

import argparse
import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch
import transformers
from flax import nnx

from benchmarks import run_one_of
from benchmarks.domains import NUM_EPISODES, TUNING, format_by_domain
from benchmarks.pytorch.backbones import FoldedResNet
from benchmarks.timing import Row, medians, seconds
from ifr_jax import evaluate, load_backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.hub import SHORT_NAMES, WHOLE_FRAME
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.models.resnet import STEMS, ResNet18, ResNetArchitecture
from ifr_jax.backbones.registry import create, trainable_architectures
from ifr_jax.core.outputs import Features
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import NCC, Readout, Representation
from ifr_jax.runtime.compilation import draw_weights
from ifr_jax.runtime.devices import chunks, in_threads, num_cores, num_threads

BACKBONES = (
    "fast",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "accurate",
    "facebook/dinov2-with-registers-small",
    "facebook/dinov2-base",
    "best",
)
METHODS = {"ncc": NCC()}  # Pyramid's constants were learned on these domains.
SHOTS = (1, 5)


def accuracies(backbone: Backbone, domain: Path, shots: int) -> dict[str, np.ndarray]:
    """Returns each method's accuracy on each episode."""
    num_classes = sum(path.is_dir() for path in domain.iterdir())
    protocol = f"{num_classes}way{shots}shot"
    results = evaluate(domain, METHODS, backbone=backbone, protocol=protocol, num_episodes=NUM_EPISODES).episodes
    return {method: np.array([result.accuracy for result in results if result.method == method]) for method in METHODS}


def accuracy(parser: argparse.ArgumentParser) -> None:
    """The accuracy of backbones on the five tuning domains, on the same tasks, each with all of a domain's classes."""
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    flags = parser.parse_args()
    for name in flags.backbones:
        backbone = load_backbone(name, preprocessing=WHOLE_FRAME)
        for shots in SHOTS:
            by_domain = [accuracies(backbone, flags.data / domain, shots) for domain in TUNING]
            for method in METHODS:
                samples = [100 * domain[method] for domain in by_domain]
                print(f"{name}, {method}, {shots}-shot: {format_by_domain(samples)}", flush=True)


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


RESNET_50 = "timm/resnet50.a1_in1k"
TRANSFORMERS = {"DINOv2-small": SHORT_NAMES["accurate"], "SigLIP-base": SHORT_NAMES["best"]}
BATCH_SIZES = (2, 8, 32)


def embedded(embedder: Embedder, pixels: np.ndarray, form: Readout) -> Features:
    """Embeds as the evaluator does, with a batch in flight on each core."""
    batches = in_threads(lambda x: embedder(x, (form,))[0], chunks(pixels, embedder.batch_size), num_threads())
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def compare(name: str, backbone: Backbone, rivals: Mapping[str, Rival], count: int) -> Row:
    """Checks that all give the same maps. The baseline is the quickest rival, at the best of `BATCH_SIZES`."""
    embedder, size = Embedder(backbone), backbone.preprocessing.image_size
    pixels = np.random.default_rng(0).random((count, size, size, 3), np.float32)
    images = torch.tensor(backbone.preprocessing.normalise(pixels)).permute(0, 3, 1, 2)

    def theirs(rival: Rival, batch_size: int) -> np.ndarray:
        return np.concatenate([rival(batch) for batch in images.split(batch_size)])

    compilation = seconds(lambda: embedded(embedder, pixels[:1], Representation.MAPS))
    found = embedded(embedder, pixels, Representation.MAPS)
    for rival in rivals.values():
        expected = theirs(rival, 8)
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4 * np.abs(expected).max())
    works = (functools.partial(theirs, rival, size) for rival in rivals.values() for size in BATCH_SIZES)
    ours, *others = medians(lambda: embedded(embedder, pixels, Representation.MAPS), *works, repeats=5)
    best = np.reshape(others, (len(rivals), -1)).min(axis=1) / count
    notes = [f"{rival} {time:.3g}" for rival, time in zip(rivals, best, strict=True)]
    note = "; ".join([*notes, f"first call {compilation:.0f} s"])
    return Row(f"{name}, an image of {size} px", best.min(), ours / count, note)


def rows() -> Iterator[Row]:
    url = ResNet18(ResNetArchitecture("url"), STEMS["url"].preprocessing, rngs=nnx.Rngs(0))
    for backbone, count in ((default_backbone(), 128), (url, 128), (load_backbone(RESNET_50), 32)):
        yield compare(str(backbone.architecture), backbone, resnet_rivals(backbone), count)
    for name, hub_id in TRANSFORMERS.items():
        backbone = load_backbone(hub_id)
        yield compare(name, backbone, transformer_rivals(hub_id, backbone), 32)


def torch_weights(backbone: Backbone) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(tensor) for name, tensor in to_tensors(backbone).items()}


default_backbone = functools.cache(load_backbone)


RANDOM = {name: trainable_architectures()[name] for name in ("swin", "resnet12", "conv4")}
RANDOM["convnext"] = ConvNeXtArchitecture()
_ROUND_SECONDS = 1


def backbone_of(name: str, size: int | None) -> Backbone:
    if name not in RANDOM:
        return load_backbone(name, image_size=size)
    usual = RANDOM[name].default_preprocessing()
    return draw_weights(lambda: create(RANDOM[name], dataclasses.replace(usual, image_size=size or usual.image_size)))


def report(name: str, sizes: Sequence[int | None]) -> None:
    """Times the sizes in turn, so that a change in the machine's load reaches all of them."""
    works, lines = [], []
    for size in sizes:
        embedder = Embedder(backbone_of(name, size))
        side, count = embedder.preprocessing.image_size, embedder.batch_size * num_threads()
        pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
        embed = functools.partial(embedded, embedder, form=Representation.STAGES)
        first, later = (seconds(functools.partial(embed, pixels[:1])) for _ in range(2))
        pixels = np.concatenate([pixels] * int(1 + _ROUND_SECONDS / later))
        works.append(functools.partial(embed, pixels))
        lines.append((side, len(pixels), first - later))
    for (side, count, compilation), time in zip(lines, medians(*works, repeats=3), strict=True):
        print(f"{name}, {side} px: {count / time:.1f} images a second; compiled in {compilation:.1f} s", flush=True)


def speed(parser: argparse.ArgumentParser) -> None:
    """Each backbone's images a second, from pixels in memory, and the seconds that its first call takes to compile."""
    parser.add_argument("--backbones", nargs="+", default=[*BACKBONES, *RANDOM])
    parser.add_argument("--sizes", nargs="+", type=int, default=[None], help="by default, each backbone's own")
    flags = parser.parse_args()
    for name in flags.backbones:
        report(name, flags.sizes)


if __name__ == "__main__":
    run_one_of(accuracy, speed)
