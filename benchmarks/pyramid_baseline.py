"""Pyramid in plain PyTorch, for one backbone and a support with no padding and no empty class.

It has no other authors, so it takes the same steps as `ifr_jax.methods.pyramid`, with the same constants.
The one difference is that it whitens by a direct solve, where ours uses conjugate gradients.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import count_classes
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.methods import pyramid, pyramid_features
from ifr_jax.methods.pyramid import LEARNED
from ifr_jax.methods.pyramid_features import TINY


def fit_pyramid(
    groups: Sequence[Tensor], labels: Tensor, family: str, method: pyramid.Pyramid
) -> Callable[[Sequence[Tensor]], Tensor]:
    """Fits to the support's groups, each [N, D]; returns the function from the queries' groups to logits."""
    groups = [_compress(x) for x in groups]
    members = functional.one_hot(labels, count_classes(labels)).T.to(groups[0].dtype)
    averaging = members / members.sum(dim=1, keepdim=True)
    shares, freedom = averaging.mean(dim=0), len(labels) - len(members)

    centres = [shares @ x for x in groups]
    variances = [shares @ (x - centre).square() for x, centre in zip(groups, centres, strict=True)]
    scales = [(1 + pyramid.STANDARDISING * variance / (variance.mean() + TINY)).rsqrt() for variance in variances]

    def standardise(compressed: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(compressed, centres, scales, strict=True)
        return [functional.normalize((x - centre) * scale) for x, centre, scale in parts]

    trust = freedom / max(freedom + LEARNED.doubt * method.prior_strength, TINY)
    standardised, logits = standardise(groups), _log_prior(family, centres, shares, trust)
    if trust:
        logits = logits + trust * _log_evidence(standardised, members, averaging)
    roots = logits.softmax(dim=0).sqrt()

    def join(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([root * x for root, x in zip(roots, parts, strict=True)], dim=1)

    directions, offsets = _hyperplanes(join(standardised), members, averaging, method.ridge)
    return lambda queries: LOGIT_SCALE * (join(standardise([_compress(x) for x in queries])) @ directions.T + offsets)


def _compress(group: Tensor) -> Tensor:
    x = functional.normalize(group)
    return functional.normalize(x * (x.square() + pyramid_features._SMOOTHING / x.shape[1]).pow(-1 / 8))


def _log_prior(family: str, centres: Sequence[Tensor], shares: Tensor, trust: float) -> Tensor:
    biased = 1 - torch.stack([centre @ centre for centre in centres])
    spreads = biased / (1 - shares @ shares).clamp(min=pyramid_features._MIN_UNBIASING)
    logs = (spreads.clamp(min=0) + pyramid._MIN_SPREAD).log()
    start, slope, standing = shares.new_tensor(LEARNED.priors[family])
    return (start + slope * logs[0]).lerp(standing, trust)


def _log_evidence(groups: Sequence[Tensor], members: Tensor, averaging: Tensor) -> Tensor:
    own, shares = members.T, averaging.mean(dim=0)
    with_means = torch.stack([x @ (averaging @ x).T for x in groups])  # [G, N, K]
    with_self = torch.stack([x.square().sum(dim=1) for x in groups])
    sizes = own @ members.sum(dim=1)
    with_classmates = (sizes * (own * with_means).sum(dim=2) - with_self) / (sizes - 1).clamp(min=1)
    like_own = with_classmates @ functional.normalize(shares * (sizes > 1), p=1, dim=0)

    rivals = functional.normalize((shares[:, None] * (1 - own)).flatten(), p=1, dim=0)
    like_rivals = with_means.flatten(1) @ rivals
    noise = (with_means.flatten(1) - like_rivals[:, None]).square() @ rivals
    by_lead = LEARNED.lead_power * ((like_own - like_rivals).clamp(min=0) + LEARNED.least_lead).log()
    return by_lead - LEARNED.noise_power * (noise + LEARNED.least_noise).log()


@functools.cache
def _waves(num_channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.as_tensor(pyramid.probe_waves(num_channels), dtype=dtype, device=device)


def _hyperplanes(z: Tensor, members: Tensor, averaging: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    means, freedom = averaging @ z, max(len(z) - len(members), 1)
    deviations = z - members.T @ means
    ridge = factor * LEARNED.ridge * freedom**LEARNED.freedom_power

    gram = deviations @ deviations.T
    gram.diagonal().add_(ridge)
    root, _ = torch.linalg.cholesky_ex(gram)  # Unlike `cholesky`, this does not wait for the device.
    whitened = means - torch.cholesky_solve(deviations @ means.T, root).T @ deviations

    phases = deviations @ _waves(z.shape[1], z.dtype, z.device)
    probes = (phases * (deviations.square().sum() / len(z) + pyramid._MIN_PROBED).rsqrt() + torch.pi / 4).sin()
    probes = probes - members.T @ (averaging @ probes)
    inverse_sum = (torch.cholesky_solve(probes, root) * probes).sum()
    noise = (probes.square().sum() - ridge * inverse_sum) / (inverse_sum + TINY)

    squared_lengths = (whitened * means).sum(dim=1)
    allowance = LEARNED.noise_allowance + LEARNED.centre_allowance / len(members)
    offsets = (allowance * noise / members.sum(dim=1) - squared_lengths) / 2
    scale = (squared_lengths.mean() + TINY).rsqrt()
    return scale * whitened, scale * offsets
