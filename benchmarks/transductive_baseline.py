"""The transductive methods in PyTorch, for one episode at a time and at their defaults. Each returns scores [Q, K]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize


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
    support, query = ((normalize(x).relu() + 1e-6).sqrt() for x in (support, query))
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
        centres, bias = _means(torch.cat([members, scores]), both), (scores.mean(0) + 1e-6).log()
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
