"""What every source provides."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

SPLIT_NAMES = {
    "test": ("test", "testing", "meta-test"),
    "valid": ("val", "valid", "validation", "meta-val"),
    "train": ("train", "training", "meta-train"),
}
"""The splits, and what a folder or TFDS may call each."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled images with random access. Images are numbered from 0, class after class.

    Attributes:
        layout: How the source was read, in words.
        class_sizes: The number of images of each class, by name, in order.
        read: From an image's number to its encoded bytes. Threads can share it, and it leaves no file open.
        locate: From an image's number to where a user can find it.
        groups: The class numbers of each group, by name. A flat dataset has none.
        meta_dataset: The benchmark's name for the dataset, if these are its classes and images exactly.
        nodes: If the classes are the leaves of a graph, the numbers of those under each other node, by name.
        stamp: From an image's number to text that changes whenever its bytes do, without reading them; or to None.
        folder_sizes: If the classes are the innermost folders, the sizes of those, the empty ones included.
    """

    layout: str
    class_sizes: Mapping[str, int]
    read: Callable[[int], bytes]
    locate: Callable[[int], str]
    groups: Mapping[str, range] = dataclasses.field(default_factory=dict)
    meta_dataset: str | None = None
    nodes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    stamp: Callable[[int], str | None] = lambda image: None
    folder_sizes: Sequence[int] = ()

    @property
    def num_images(self) -> int:
        return sum(self.class_sizes.values())

    @property
    def description(self) -> str:
        groups = f" in {len(self.groups)} groups" if len(self.groups) > 1 else ""
        graph = f" under {len(self.nodes)} graph nodes" if self.nodes else ""
        classes = "1 class" if len(self.class_sizes) == 1 else f"{len(self.class_sizes)} classes"
        return f"{self.num_images:,} images of {classes}{groups}{graph}, read as {self.layout}"


class Numbering:
    """From an image's number to its class's, and to its own within the class."""

    def __init__(self, class_sizes: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(class_sizes)]

    def __call__(self, image: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._starts, image) - 1
        return number, int(image) - self._starts[number]


def spans(sizes: Mapping[str, int]) -> dict[str, range]:
    """Lays runs of these sizes end to end, from 0."""
    ends = itertools.accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
