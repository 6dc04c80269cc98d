"""How a run reads images of more than 8 bits. Its checkpoints record that, so that it never changes in mid-run."""

from collections.abc import Mapping, Sequence
from typing import Any

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import PLAIN, Decoding
from ifr_jax.data.levels import Levels

_LEVELS = "levels"


def describe_decodings(decodings: Sequence[Decoding]) -> dict[str, Any]:
    """Returns the entry of a checkpoint's experiment that holds each dataset's black and white."""
    return {_LEVELS: [[levels._asdict() for levels in decoding.levels] for decoding in decodings]}


def resume_decodings(datasets: Mapping[str, Dataset], stored: Mapping[str, Any]) -> list[Decoding]:
    """Undoes `describe_decodings`. A run that recorded no levels read 16-bit images over their whole range."""
    if _LEVELS not in stored:
        return [PLAIN] * len(datasets)
    return [Decoding(tuple(Levels(**levels) for levels in of_dataset)) for of_dataset in stored[_LEVELS]]
