"""The one place that says how a CPU and an accelerator are used differently."""

import dataclasses
import math
import os

import jax


@dataclasses.dataclass(frozen=True)
class Policy:
    """Sizes and kernels for one kind of device. They change speed and memory, and results only by rounding.

    Attributes:
        uses_cpu_kernels: Whether to use the forms in `kernels` and `convolutions` that suit XLA's CPU backend.
        fits_shapes_to_data: Whether episodes are padded no further than their dataset needs. Otherwise only the
            protocol decides the shapes, so that all datasets share their programs.
        support_buckets: The sizes that a support is padded to, besides the largest.
        coarse_buckets: The same for a quick method in a short run, where compiling takes longer than adapting.
        table_rows: The sizes that a table of features may have, if memory allows.
        shares_host_memory: Whether a lone device reads a table where the host wrote it. Otherwise it is sent in pieces.
        measures_backbone: Whether a trial compilation finds the memory that an image takes.
        decodes_in_workers: Whether many images are decoded in other processes.
        images_per_batch: The most that one device embeds in one call, at up to 224 px. Memory may allow fewer.
        positions_per_batch: The most positions of the last maps in one such call.
        episodes_per_batch: The most that one device adapts in one call. Memory may allow fewer.
        batches_in_flight: The most calls that run at once, each on its own thread.
        attention_rows: The positions that attend at a time.
        tile_tokens: The side of a tile of token-to-token scores.
        query_tokens: The tokens of queries that are scored at a time.
        kept_attention_bytes: The largest matrix of attention weights that is kept for the backward pass.
        kept_activations: What a method that tunes the backbone keeps at a time, in values of its stages' maps.
        kept_pixels: The pixels whose activations are kept at a time, in a gradient through a whole episode.
    """

    uses_cpu_kernels: bool
    fits_shapes_to_data: bool
    support_buckets: tuple[int, ...]
    coarse_buckets: tuple[int, ...]
    table_rows: tuple[int, ...]
    shares_host_memory: bool
    measures_backbone: bool
    decodes_in_workers: bool
    images_per_batch: int
    positions_per_batch: float
    episodes_per_batch: int
    batches_in_flight: int
    attention_rows: int
    tile_tokens: int
    query_tokens: int
    kept_attention_bytes: int
    kept_activations: int
    kept_pixels: int = 32 * 224**2


_RESNET_MAPS = 456_000  # The values in the maps of either ResNet-18's stages, at its own size.
_ACCELERATOR_BUCKETS = (32, 64, 128, 192, 256, 384)  # So few that a short run needs no coarser ones.

# Blocks are small enough to stay in the cache, as does the optimiser state of one episode to a thread. XLA keeps
# the cores busier with several small programs than with one. A thousand rows repay the packing of a layer's weights;
# with more, a program's working memory is so large that the allocator maps it afresh for each call.
CPU = Policy(
    uses_cpu_kernels=True,
    fits_shapes_to_data=True,
    support_buckets=(16, 32, 64, 96, 128, 192, 256, 320, 384, 448),
    coarse_buckets=(64, 128, 256, 384),
    table_rows=(2**8, 2**11, 2**14, 2**17),
    shares_host_memory=True,
    measures_backbone=False,
    decodes_in_workers=False,
    images_per_batch=32,
    positions_per_batch=1024,
    episodes_per_batch=1,
    batches_in_flight=8,
    attention_rows=384,
    tile_tokens=512,
    query_tokens=1024,
    kept_attention_bytes=768 * 2**20,
    kept_activations=64 * _RESNET_MAPS,
)

# Compiling costs more than padding, and blocks only bound the memory. The second thread sends a batch while the first
# one's runs.
ACCELERATOR = Policy(
    uses_cpu_kernels=False,
    fits_shapes_to_data=False,
    support_buckets=_ACCELERATOR_BUCKETS,
    coarse_buckets=_ACCELERATOR_BUCKETS,
    table_rows=(2**19,),
    shares_host_memory=False,
    measures_backbone=True,
    decodes_in_workers=True,
    images_per_batch=512,
    positions_per_batch=math.inf,
    episodes_per_batch=32,
    batches_in_flight=2,
    attention_rows=4096,
    tile_tokens=4096,
    query_tokens=2048,
    kept_attention_bytes=1536 * 2**20,
    kept_activations=256 * _RESNET_MAPS,
)


def device_policy() -> Policy:
    """Returns the policy of the device that JAX computes on. Programs read it when they are traced.

    `IFR_JAX_POLICY=accelerator` gives a CPU the other one, to try it.
    """
    is_forced = os.environ.get("IFR_JAX_POLICY") == "accelerator"
    return CPU if jax.default_backend() == "cpu" and not is_forced else ACCELERATOR
