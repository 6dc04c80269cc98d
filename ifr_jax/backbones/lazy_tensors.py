"""Tensors that are read only when they are asked for."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

ReadTensor = Callable[[], np.ndarray]


class LazyTensors(Mapping[str, np.ndarray]):
    """Listing the names reads nothing. Each look-up reads one tensor, as float32."""

    def __init__(self, readers: Mapping[str, ReadTensor]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._readers[name]().astype(np.float32, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
