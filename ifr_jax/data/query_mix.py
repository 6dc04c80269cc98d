"""How an episode's queries are shared among its classes."""

import numpy as np

BALANCED = "balanced"
QUERY_MIXES = (BALANCED, "dirichlet", "half")

_CONCENTRATION = 2.0  # As in Veilleux et al. (NeurIPS 2021).


def query_counts(mix: str, per_class: int, available: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns each class's queries, given how many a balanced episode has, and the most that each class can give."""
    ways = len(available)
    if mix == "dirichlet":
        return _apportion(ways * per_class, rng.dirichlet(np.full(ways, _CONCENTRATION)), available)
    if mix == "half":
        return np.where(rng.permutation(ways) < ways // 2, 0, per_class)
    return np.full(ways, per_class)


def _apportion(total: int, shares: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Rounds by the largest remainders. What a class cannot give goes to the others, by their shares."""
    is_full = np.zeros(len(shares), bool)
    quotas = total * shares
    while (quotas > most).any():
        is_full |= quotas > most
        left = total - most[is_full].sum()
        quotas = np.where(is_full, most, left * shares / (shares[~is_full].sum() or 1))
    counts = np.floor(quotas).astype(int)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return counts
