"""The one place that says how a CPU and an accelerator are used differently."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Policy:
    """Sizes and kernels for one kind of device. They change speed and memory, and results only by rounding.

    Attributes:
        uses_cpu_kernels: Whether to use the forms in `kernels` and `convolutions` that suit XLA's CPU backend.
        images_per_batch: What one device embeds in one call, at up to 224 px.
        episodes_per_batch: The most that one device adapts in one call. Memory may allow fewer.
        batches_in_flight: The most calls that run at once, each on its own thread.
        attention_rows: The positions that attend at a time.
        tile_tokens: The side of a tile of token-to-token scores.
        query_tokens: The tokens of queries that are scored at a time.
        kept_attention_bytes: The largest matrix of attention weights that is kept for the backward pass.
        kept_pixels: The pixels whose activations are kept at a time, in a gradient through a whole episode.
        kept_activations: The same for a method that tunes the backbone, in values of its largest map.
    """

    uses_cpu_kernels: bool
    images_per_batch: int
    episodes_per_batch: int
    batches_in_flight: int
    attention_rows: int
    tile_tokens: int
    query_tokens: int
    kept_attention_bytes: int = 768 * 2**20
    kept_pixels: int = 32 * 224**2
    kept_activations: int = 32 * 42 * 42 * 64  # 32 images, for either ResNet-18 at its own size.


# Blocks are small enough to stay in the cache, as does the optimiser state of one episode to a thread. XLA keeps
# the cores busier with several small programs than with one.
CPU = Policy(
    uses_cpu_kernels=True,
    images_per_batch=16,
    episodes_per_batch=1,
    batches_in_flight=8,
    attention_rows=384,
    tile_tokens=512,
    query_tokens=1024,
)

# Blocks only bound the memory. The second thread loads a batch while the first one's runs.
ACCELERATOR = Policy(
    uses_cpu_kernels=False,
    images_per_batch=256,
    episodes_per_batch=64,
    batches_in_flight=2,
    attention_rows=4096,
    tile_tokens=4096,
    query_tokens=2048,
)


def device_policy() -> Policy:
    """Returns the policy of the device that JAX computes on. Programs read it when they are traced."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
