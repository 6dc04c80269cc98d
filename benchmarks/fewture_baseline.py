"""FewTURE's head in plain PyTorch, working as its authors' code does.

Every step forms the whole [support tokens, support tokens] matrix of cosines again, adds a mask of that size and
the weights, regroups it by class and takes one logsumexp, under autograd and `torch.optim.SGD`.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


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
