"""How a ViT knows where a patch lies: stored embeddings resized to the image, or rotations."""

import jax
import jax.numpy as jnp
import numpy as np

_BICUBIC_A = -0.75


def resize_bicubic(positions: jax.Array, height: int, width: int, offset: float) -> jax.Array:
    """Resizes embeddings [side, side, C] as PyTorch does without antialiasing."""
    rows, columns = (_bicubic(len(positions), side, offset).astype(positions.dtype) for side in (height, width))
    return jnp.einsum("hi,wj,ijc->hwc", rows, columns, positions)


def _bicubic(old: int, new: int, offset: float) -> np.ndarray:
    """Returns PyTorch's bicubic resizing of one axis as a matrix [new, old].

    Its kernel has a = -0.75 and its edges are clamped; `jax.image.resize` differs in both.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), _BICUBIC_A
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def rotary_angles(height: int, width: int, head_width: int, base: float, num_unturned: int) -> np.ndarray:
    """Returns DINOv3's angles [tokens, head_width / 2]: none for the first tokens, then each patch's row and column."""
    rows, columns = ((2 * np.arange(side) + 1) / side - 1 for side in (height, width))
    places = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
    frequencies = base ** -np.linspace(0, 1, head_width // 4, endpoint=False)
    angles = 2 * np.pi * places[..., None] * frequencies
    return np.pad(angles.reshape(height * width, -1), ((num_unturned, 0), (0, 0)))


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns each channel in the first half of x [runs, tokens, heads, head_width] towards its pair in the second."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles[:, None]).astype(x.dtype), jnp.sin(angles[:, None]).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
