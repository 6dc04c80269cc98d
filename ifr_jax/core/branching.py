"""A choice between two computations that stays a choice under `vmap`."""

import jax
from jaxtyping import Array, Bool


@jax.custom_batching.custom_vmap
def for_whole_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Returns the condition, or inside `vmap` whether it holds for every member of the batch.

    Given a condition that varies over a batch, `jax.lax.cond` runs both branches. Given this, it runs one.
    """
    return condition


@for_whole_batch.def_vmap
def _reduce_batch(size: int, is_batched: list[bool], conditions: Bool[Array, "..."]) -> tuple[Bool[Array, ""], bool]:
    return for_whole_batch(conditions.all()), False  # The call reduces over any `vmap` further out.
