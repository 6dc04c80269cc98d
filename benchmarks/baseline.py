"""URL and IFR in plain PyTorch, working as the papers' code does.

One episode at a time, embedded afresh; channels-first maps and 1x1 convolutions; the whole attention matrix
in memory; autograd and `torch.optim.Adadelta`. It leaves out one cost of the IFR authors' loop, which also
scores the queries after every step.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional


@torch.no_grad()
def resnet18(weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """Returns the last maps [N, 512, H, W] of timm's and torchvision's ResNet-18."""

    def layer(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, variance, scale, shift = (
            weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, variance, scale, shift)

    x = functional.max_pool2d(layer(images, "conv1", "bn1", stride=2).relu(), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride) if stride == 2 else x
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        x = (layer(x, f"{block}.conv2", f"{block}.bn2") + skip).relu()
    return x


def stepwise_softmax(scores: Tensor, dim: int) -> Tensor:
    """The softmax as four autograd operations, which is how the IFR authors compute it."""
    exponentials = (scores - scores.max(dim=dim, keepdim=True).values).exp()
    return exponentials / exponentials.sum(dim=dim, keepdim=True)


def plain_attention(x: Tensor, views: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Returns the reconstruction of every position of maps x, as rows."""
    q, k, v = (_rows(functional.conv2d(*pair)) for pair in ((x, query), (views, key), (views, value)))
    return stepwise_softmax(q @ k.T * x.shape[1] ** -0.5, dim=1) @ v


def fused_attention(x: Tensor, views: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The same by PyTorch's fused kernel, with the matrices moved so that keys and values are constants."""
    queries, constants = _rows(x) @ (query.flatten(1).T @ key.flatten(1)), _rows(views)[None, None]
    return functional.scaled_dot_product_attention(queries[None, None], constants, constants)[0, 0] @ value.flatten(1).T


def fit_url(
    maps: Tensor, labels: Tensor, learning_rate: float = 1.0, num_steps: int = 40
) -> Callable[[Tensor], Tensor]:
    """Adapts URL to support maps [N, C, H, W]; returns the function from query maps to logits."""
    pooled = functional.adaptive_avg_pool2d(maps, 1)
    weight = _identity(maps)
    _train([weight], lambda: functional.conv2d(pooled, weight).flatten(1), labels, learning_rate, num_steps)

    @torch.no_grad()
    def predict(queries: Tensor) -> Tensor:
        vectors = functional.conv2d(functional.adaptive_avg_pool2d(queries, 1), weight).flatten(1)
        return logits_of(vectors, functional.conv2d(pooled, weight).flatten(1), labels)

    return predict


def fit_ifr(
    maps: Tensor,
    labels: Tensor,
    views: Tensor,
    alpha: float = 1e-4,
    init_scale: float = 1e-4,
    learning_rate: float = 0.1,
    num_steps: int = 50,
    attend: Callable[..., Tensor] = plain_attention,
) -> Callable[[Tensor], Tensor]:
    """Adapts IFR, by the paper's equations; returns the function from query maps to logits."""
    channels = maps.shape[1]
    query, key, value = (_identity(maps, init_scale) for _ in range(3))
    weight = _identity(maps)

    def fuse(x: Tensor) -> Tensor:
        reconstruction = attend(x, views, query, key, value).reshape(len(x), *x.shape[2:], channels)
        return x + alpha * reconstruction.permute(0, 3, 1, 2)

    def head(normalised: Tensor) -> Tensor:
        return functional.conv2d(functional.adaptive_avg_pool2d(normalised, 1), weight).flatten(1)

    def embed_support() -> Tensor:
        return head(functional.batch_norm(fuse(maps), None, None, training=True))

    _train([query, key, value, weight], embed_support, labels, learning_rate, num_steps)

    @torch.no_grad()
    def predict(queries: Tensor) -> Tensor:
        fused = fuse(maps)
        variance, mean = torch.var_mean(fused, dim=(0, 2, 3), correction=0)
        vectors, support = (head(functional.batch_norm(x, mean, variance)) for x in (fuse(queries), fused))
        return logits_of(vectors, support, labels)

    return predict


def fit_release(maps: Tensor, labels: Tensor, views: Tensor, num_steps: int = 40) -> Callable[[Tensor], Tensor]:
    """Adapts IFR as released, at its README's settings; returns the function from query maps to logits."""
    channels = maps.shape[1]
    query, key, value = (_identity(maps, 1e-4) for _ in range(3))
    weight = _identity(maps)
    norm = torch.nn.BatchNorm2d(channels, affine=False, dtype=maps.dtype, device=maps.device)

    def embed(x: Tensor) -> Tensor:
        q, k, v = (functional.conv2d(*p).reshape(-1, channels) for p in ((x, query), (views, key), (views, value)))
        scores = (q @ k.T * channels**-0.5).view(len(x), -1, len(k))
        fused = x + 10 * (stepwise_softmax(scores, dim=1) @ v).view(x.shape)
        return functional.conv2d(functional.adaptive_avg_pool2d(norm(fused), 1), weight).flatten(1)

    _train([query, key, value, weight], lambda: embed(maps), labels, 0.1, num_steps, weight_decay=0.1)
    norm.eval()
    return torch.no_grad()(lambda queries: logits_of(embed(queries), embed(maps), labels))


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def _identity(maps: Tensor, scale: float = 1.0) -> Tensor:
    identity = torch.eye(maps.shape[1], dtype=maps.dtype, device=maps.device)
    return (scale * identity)[:, :, None, None].requires_grad_()


def count_classes(labels: Tensor) -> int:
    """Returns K. On an accelerator this waits for the device, so a loop asks once, before its steps."""
    return int(labels.max()) + 1


def logits_of(vectors: Tensor, support: Tensor, labels: Tensor, num_classes: int | None = None) -> Tensor:
    """Returns ten times the cosines of vectors with the support's class means."""
    members = functional.one_hot(labels, num_classes or count_classes(labels)).T.to(support.dtype)
    prototypes = members @ support / members.sum(dim=1, keepdim=True)
    return 10 * functional.cosine_similarity(vectors[:, None], prototypes[None], dim=-1, eps=1e-30)


def _train(
    parameters: Iterable[Tensor],
    embed: Callable[[], Tensor],
    labels: Tensor,
    learning_rate: float,
    num_steps: int,
    weight_decay: float = 0.0,
) -> None:
    optimizer = torch.optim.Adadelta(parameters, lr=learning_rate, weight_decay=weight_decay)
    num_classes = count_classes(labels)
    for _ in range(num_steps):
        optimizer.zero_grad()
        vectors = embed()
        functional.cross_entropy(logits_of(vectors, vectors, labels, num_classes), labels).backward()
        optimizer.step()
