"""An episode of real images, in both libraries' layouts."""

import functools
import time

import jax
import numpy as np
import torch

import ifr_jax
from benchmarks import baseline
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import AUGMENTATIONS, Method
from ifr_jax.data import sampler
from ifr_jax.data.augmentation import augment
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import decode
from ifr_jax.data.sources import locate, open_dataset

default_backbone = functools.cache(ifr_jax.load_backbone)


class Episode:
    """The baseline embeds it afresh, as the papers' code does.

    Attributes:
        pixels: Of the support, its views and the queries, from 0 to 1.
        images: The same, normalised and channels first.
        maps, views, query: The baseline's maps of each, which took `embedding_seconds`.
    """

    def __init__(self, dataset: Dataset, drawn: sampler.Episode) -> None:
        self.backbone, self.labels, self.ways = default_backbone(), drawn.support_labels, drawn.sizes.num_classes
        preprocessing, self.targets = self.backbone.preprocessing, torch.tensor(drawn.support_labels).long()
        support, query = (
            np.stack([preprocessing.resize(decode(dataset.read(i), dataset.locate(i))) for i in images])
            for images in (drawn.support, drawn.query)
        )
        keys = jax.random.split(jax.random.key(0), len(support))
        views = jax.jit(jax.vmap(functools.partial(augment, names=AUGMENTATIONS)))(keys, support)
        self.pixels = (support, np.asarray(views), query)
        self.images = [torch.tensor(preprocessing.normalise(x)).permute(0, 3, 1, 2) for x in self.pixels]

        weights, start = torch_weights(self.backbone), time.perf_counter()
        self.maps, self.views, self.query = (baseline.resnet18(weights, x.contiguous()) for x in self.images)
        self.embedding_seconds = time.perf_counter() - start

    @classmethod
    def fixed(cls, source: str, ways: int, shots: int) -> "Episode":
        dataset = open_dataset(locate(source))
        return cls(dataset, sampler.Sampler(source, dataset, sampler.Protocol.named(f"{ways}way{shots}shot"), 0)(0))

    def support(self, method: Method) -> ifr_jax.Support:
        """Returns what the evaluator would read from its cache for the method."""
        support = ifr_jax.Support(channels_last(self.maps), self.labels, self.ways, channels_last(self.views)[None])
        needs = method.specialize(support).needs
        features = needs.representation.of(support.features)
        return jax.device_put(support.replace(features=features, views=support.views if needs.num_views else None))


def torch_weights(backbone: Backbone) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(tensor) for name, tensor in to_tensors(backbone).items()}


def channels_last(maps: torch.Tensor) -> np.ndarray:
    return maps.permute(0, 2, 3, 1).contiguous().numpy()
