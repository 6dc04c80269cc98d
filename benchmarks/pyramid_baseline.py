"""Pyramid in plain PyTorch, for a support with no padding and no empty class.

It has no other authors, so it takes the same steps as `ifr_jax.methods.pyramid`, with that module's constants.
The one difference is that it whitens by a direct solve, where ours uses conjugate gradients.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import count_classes
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.methods import pyramid, pyramid_groups

_ADAM_DECAY = 0.999  # Of the squared gradients.
_ADAM_EPSILON = 1e-8


def fit_pyramid(
    groups: Sequence[Tensor], labels: Tensor, prior: pyramid_groups.Prior, method: pyramid.Pyramid
) -> Callable[[Sequence[Tensor]], Tensor]:
    """Fits to the support's groups, each [N, D]; returns the function from the queries' groups to logits."""
    groups = [_compress(x) for x in groups]
    members = functional.one_hot(labels, count_classes(labels)).T.to(groups[0].dtype)
    shares = (members / members.sum(dim=1, keepdim=True)).mean(dim=0)

    centres = [shares @ x for x in groups]
    strength = pyramid._STANDARDISING * len(labels) / (len(labels) + pyramid._HALF_TRUSTED)
    variances = [shares @ (x - centre).square() for x, centre in zip(groups, centres, strict=True)]
    scales = [(1 + strength * variance / (variance.mean() + pyramid._TINY)).rsqrt() for variance in variances]

    def standardise(compressed: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(compressed, centres, scales, strict=True)
        return [functional.normalize((x - centre) * scale) for x, centre, scale in parts]

    standardised = standardise(groups)
    roots = _learn_weights(method, _prior_logits(prior, centres, shares), standardised, labels, members).sqrt()

    def join(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([root * x for root, x in zip(roots, parts, strict=True)], dim=1)

    directions = _class_directions(join(standardised), members, method.ridge)
    return lambda queries: LOGIT_SCALE * (join(standardise([_compress(x) for x in queries])) @ directions.T)


def _compress(group: Tensor) -> Tensor:
    x = functional.normalize(group)
    return functional.normalize(x * (x.square() + pyramid._SMOOTHING / x.shape[1]).pow(-1 / 8))


def _prior_logits(prior: pyramid_groups.Prior, centres: Sequence[Tensor], shares: Tensor) -> Tensor:
    biased = 1 - torch.stack([centre @ centre for centre in centres])
    spreads = biased / (1 - shares @ shares).clamp(min=pyramid._MIN_UNBIASING)
    log_spread = (spreads + pyramid_groups._MIN_SPREAD).log().mean()
    variety = torch.sigmoid(pyramid_groups._SLOPE * (log_spread - prior.midpoint))
    alike, varied = shares.new_tensor([prior.alike, prior.varied])
    return alike.lerp(varied, variety)


def _learn_weights(
    method: pyramid.Pyramid, prior_logits: Tensor, groups: Sequence[Tensor], labels: Tensor, members: Tensor
) -> Tensor:
    """Learns the groups' weights on the leave-one-out cosines of images with class means."""
    own = members.T
    with_sums = torch.stack([x @ (members @ x).T for x in groups], dim=2)  # [N, K, G]
    with_self = torch.stack([x.square().sum(dim=1, keepdim=True) for x in groups], dim=2)
    products = with_sums - own[..., None] * with_self
    squared_sums = (own[..., None] * with_sums).sum(dim=0)
    squares = squared_sums - own[..., None] * (2 * with_sums - with_self)
    has_classmate = members.sum(dim=1)[labels] > 1

    def loss(parameters: Tensor) -> Tensor:
        shift, log_scale = parameters[:-1], parameters[-1]
        weights = (prior_logits + shift).softmax(dim=0)
        cosines = (products @ weights) * (squares @ weights + pyramid._MIN_SQUARED_SUM).rsqrt()
        errors = functional.cross_entropy(pyramid._START_SCALE * log_scale.exp() * cosines, labels, reduction="none")
        return (errors * has_classmate).sum() + method.prior_strength * shift @ shift

    learned = _adam(loss, prior_logits.new_zeros(len(groups) + 1), method.learning_rate, method.num_steps)
    return (prior_logits + learned[:-1]).softmax(dim=0)


def _adam(loss: Callable[[Tensor], Tensor], start: Tensor, learning_rate: float, num_steps: int) -> Tensor:
    """Adam with a trace under its square root, which `torch.optim.Adam` does not offer."""
    parameters = start.clone().requires_grad_()
    mean, mean_square = torch.zeros_like(start), torch.zeros_like(start)
    for step in range(1, num_steps + 1):
        (gradient,) = torch.autograd.grad(loss(parameters), parameters)
        with torch.no_grad():
            mean.lerp_(gradient, 1 - pyramid._ADAM_MOMENTUM)
            mean_square.lerp_(gradient.square(), 1 - _ADAM_DECAY)
            size = (mean_square / (1 - _ADAM_DECAY**step) + pyramid._TINY).sqrt() + _ADAM_EPSILON
            parameters.addcdiv_(mean, size, value=-learning_rate / (1 - pyramid._ADAM_MOMENTUM**step))
    return parameters.detach()


def _class_directions(z: Tensor, members: Tensor, ridge: float) -> Tensor:
    shots = members.sum(dim=1, keepdim=True)
    means = members @ z / shots
    deviations = z - members.T @ means
    within = (deviations.square().sum() / max(len(z) - len(members), 1)).clamp(max=pyramid._MAX_VARIANCE)

    gram = deviations @ deviations.T
    gram.diagonal().add_(ridge * within.clamp(min=pyramid._MIN_VARIANCE) ** pyramid._RIDGE_POWER)
    factor, _ = torch.linalg.cholesky_ex(gram)  # Unlike `cholesky`, this does not wait for the device.
    whitened = means - torch.cholesky_solve(deviations @ means.T, factor).T @ deviations

    squared_lengths = (whitened * means).sum(dim=1, keepdim=True).clamp(min=pyramid._TINY)
    return whitened * squared_lengths.rsqrt() * (1 + within / (1 - within) / shots).sqrt()
