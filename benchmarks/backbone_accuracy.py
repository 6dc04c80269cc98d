"""Accuracy of backbones on the five tuning domains, on the same tasks, each with all of a domain's classes."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.embedded import NUM_EPISODES, TUNING, format_by_domain
from ifr_jax import evaluate, load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.hub import WHOLE_FRAME
from ifr_jax.methods import NCC, Pyramid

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
METHODS = {"pyramid": Pyramid(), "ncc": NCC()}
SHOTS = (1, 5)


def accuracies(backbone: Backbone, domain: Path, shots: int) -> dict[str, np.ndarray]:
    """Returns each method's accuracy on each episode."""
    num_classes = sum(path.is_dir() for path in domain.iterdir())
    protocol = f"{num_classes}way{shots}shot"
    results = evaluate(domain, METHODS, backbone=backbone, protocol=protocol, num_episodes=NUM_EPISODES).episodes
    return {method: np.array([result.accuracy for result in results if result.method == method]) for method in METHODS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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


if __name__ == "__main__":
    main()
