"""The nearest centroid classifier and CoPA in plain PyTorch, on pooled vectors.

CoPA works as its paper's algorithm does: every support image is paired with a copy of its class's prototype, and
each step forms the whole [N, N] matrix of cosines, under autograd and `torch.optim.Adam`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import count_classes, logits_of

_TRAINING_SCALE = math.exp(2)  # Of the cosines in CoPA's loss.


def fit_ncc(vectors: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes support vectors [N, C]; returns the function from query vectors to logits."""
    return lambda queries: logits_of(queries, vectors, labels)


def fit_copa(
    vectors: Tensor, labels: Tensor, learning_rate: float = 1e-3, weight_decay: float = 0.1, num_steps: int = 50
) -> Callable[[Tensor], Tensor]:
    """Adapts CoPA to support vectors [N, C]; returns the function from query vectors to logits."""
    num_classes = count_classes(labels)
    members = functional.one_hot(labels, num_classes).T.to(vectors.dtype)
    prototypes = (members @ vectors / members.sum(dim=1, keepdim=True))[labels]
    image_weight, prototype_weight = (
        torch.eye(vectors.shape[1], dtype=vectors.dtype, device=vectors.device, requires_grad=True) for _ in range(2)
    )
    diagonal = torch.arange(len(vectors), device=vectors.device)

    parameters = [image_weight, prototype_weight]
    optimizer = torch.optim.Adam(parameters, lr=learning_rate, weight_decay=weight_decay, fused=True)
    for _ in range(num_steps):
        optimizer.zero_grad()
        rows, columns = (functional.normalize(x) for x in (vectors @ image_weight, prototypes @ prototype_weight))
        logits = _TRAINING_SCALE * rows @ columns.T
        loss = (functional.cross_entropy(logits, diagonal) + functional.cross_entropy(logits.T, diagonal)) / 2
        loss.backward()
        optimizer.step()

    @torch.no_grad()
    def predict(queries: Tensor) -> Tensor:
        return logits_of(queries @ image_weight, vectors @ prototype_weight, labels, num_classes)

    return predict
