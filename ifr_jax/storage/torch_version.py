"""The oldest PyTorch that may read a user's file. In earlier ones, a file can run code in spite of `weights_only`."""

from pathlib import Path

from ifr_jax.errors import InputError

_OLDEST_TORCH = "2.6"


def check_torch_version(path: Path) -> None:
    """Refuses to read this file with an older one. The caller has found that PyTorch is installed."""
    import torch

    if torch.__version__ < _OLDEST_TORCH:  # It compares as a version, not as text.
        raise InputError(f"Reading {path} needs PyTorch {_OLDEST_TORCH} or later, not {torch.__version__}; upgrade it.")
