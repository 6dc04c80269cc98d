"""Methods in plain PyTorch, for one episode at a time, under autograd and PyTorch's own optimisers.

- URL and IFR work as the papers' code does, on channels-first maps with 1 x 1 convolutions, and with the whole
  attention matrix in memory. They leave out the IFR authors' scoring of the queries after every step.
- CoPA works as its paper's algorithm does: each step forms the whole [N, N] matrix of cosines between the images and
  copies of their prototypes.
- FewTURE works as its authors' code does: each step forms the whole matrix of cosines between support tokens again,
  masks and regroups it, and takes one logsumexp.
- Pyramid takes the same steps as ours, for one backbone and a support with no padding and no empty class. It whitens
  by a direct solve, where ours uses conjugate gradients.
- The transductive methods have their defaults, and return scores [Q, K].
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.methods import pyramid, pyramid_features
from ifr_jax.methods.pyramid import LEARNED
from ifr_jax.methods.pyramid_features import TINY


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


def fit_fewture(
    tokens: Tensor,
    temperature: float,
    learning_rate: float = 0.1,
    num_steps: int = 15,
    mask_window: int = 5,
    mask_across_images: bool = True,
) -> Callable[[Tensor], Tensor]:
    """Adapts to support tokens [K, shots, P, C]; returns the function from query tokens [Q, P, C] to logits.

    With one shot, the authors' mask runs from the end of one image into the next; `mask_across_images` keeps that.
    """
    ways, shots, positions, _ = tokens.shape
    support = tokens.flatten(0, 1)
    index = torch.arange(ways * shots * positions, device=tokens.device)
    hidden = index[:, None] // positions == index // positions
    if shots == 1:
        is_near = (index[:, None] - index).abs() < mask_window
        hidden = is_near if mask_across_images else hidden & is_near
    mask = -100 * hidden.to(tokens.dtype)
    weights = tokens.new_zeros(len(index), requires_grad=True)

    def cosines(images: Tensor) -> Tensor:
        rows, columns = (functional.normalize(x.flatten(0, 1), dim=1) for x in (support, images))
        return rows @ columns.T

    def logits(similarities: Tensor) -> Tensor:
        by_class = (similarities + weights[:, None]).unflatten(0, (ways, -1)).unflatten(2, (-1, positions))
        pairs = by_class.transpose(2, 3).flatten(1, 2)  # [K, pairs of tokens, images]
        return (pairs / temperature).logsumexp(dim=1).T

    labels = torch.arange(ways, device=tokens.device).repeat_interleave(shots)
    optimizer = torch.optim.SGD([weights], lr=learning_rate)
    for _ in range(num_steps):
        optimizer.zero_grad()
        functional.cross_entropy(logits(cosines(support) + mask), labels).backward()
        optimizer.step()
    return torch.no_grad()(lambda queries: logits(cosines(queries)))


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


def bd_cspn(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    query = normalize(query)
    return query @ normalize(_rectified(normalize(support), labels, query)).T


def laplacian_shot(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    query = normalize(query)
    closeness = -(torch.cdist(query, _rectified(normalize(support), labels, query)) ** 2)
    neighbours = (query @ query.T).topk(3).indices[:, 1:]
    scores = closeness.softmax(1)
    for _ in range(10):
        scores = (closeness + 0.1 * scores[neighbours].sum(1)).softmax(1)
    return scores


def tim(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    def entropy(probabilities: Tensor) -> Tensor:
        return -(probabilities * (probabilities + 1e-12).log()).sum(-1)

    return _maximise_information(
        support, labels, query, lambda x, w: 10 * x @ normalize(w).T, entropy, weight=0.5, rate=1e-3, num_steps=50
    )


def alpha_tim(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    def scores(x: Tensor, w: Tensor) -> Tensor:
        return 15 * (x @ w.T - w.square().sum(1) / 2)

    return _maximise_information(
        support, labels, query, scores, lambda p: (1 - (p**7).sum(-1)) / 6, weight=1, rate=1e-4, num_steps=1000
    )


def pt_map(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    support, query = (normalize((x.relu() + 1e-6).sqrt()) for x in (support, query))
    support, query = (normalize(x - x.mean(0)) for x in (support, query))
    members, both = _members(labels), torch.cat([support, query])
    centres = _means(members, support)
    for _ in range(30):
        plan = _sinkhorn(-10 * torch.cdist(query, centres) ** 2)
        centres += 0.3 * (_means(torch.cat([members, plan]), both) - centres)
    return _sinkhorn(-10 * torch.cdist(query, centres) ** 2)


def paddle(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    ranges = query.amax(0) - query.amin(0)
    support, query = (x / ranges.where(ranges > 0, 1) for x in (support, query))
    members, both = _members(labels), torch.cat([support, query])
    centres, bias = _means(members, support), torch.zeros(())
    for _ in range(100):
        scores = (query @ centres.T - centres.square().sum(1) / 2 + bias).softmax(1)
        centres, bias = _means(torch.cat([members, scores]), both), 0.06 * (scores.mean(0) + 1e-6).log()
    return scores


def _members(labels: Tensor) -> Tensor:
    return functional.one_hot(labels).float()


def _means(weights: Tensor, vectors: Tensor) -> Tensor:
    return weights.T @ vectors / weights.sum(0)[:, None]


def _rectified(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    members = _members(labels)
    both = torch.cat([support, query + support.mean(0) - query.mean(0)])
    cosines = normalize(both) @ normalize(_means(members, support)).T
    joins = functional.one_hot(cosines[len(support) :].argmax(1), members.shape[1])
    return _means(torch.cat([members, joins]) * cosines.exp(), both)


def _maximise_information(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    scores: Callable[[Tensor, Tensor], Tensor],
    entropy: Callable[[Tensor], Tensor],
    *,
    weight: float,
    rate: float,
    num_steps: int,
) -> Tensor:
    support, query = normalize(support), normalize(query)
    centres = _means(_members(labels), support).requires_grad_()
    optimizer = torch.optim.Adam([centres], rate)
    for _ in range(num_steps):
        optimizer.zero_grad()
        probabilities = scores(query, centres).softmax(1)
        information = entropy(probabilities.mean(0)) - weight * entropy(probabilities).mean()
        (functional.cross_entropy(scores(support, centres), labels) - information).backward()
        optimizer.step()
    return scores(query, centres).detach()


def _sinkhorn(logits: Tensor) -> Tensor:
    """Stops where EasyFSL's does."""
    plan, fair_size = logits.softmax(1), len(logits) // logits.shape[1]
    for _ in range(1000):
        before = plan.sum(1, keepdim=True)
        plan /= before
        plan *= fair_size / plan.sum(0)
        if (plan.sum(1, keepdim=True) - before).abs().max() < 1e-6:
            break
    return plan
