"""What every source provides."""

import dataclasses
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled images with random access. Images are numbered from 0, class after class.

    Attributes:
        layout: How the source was read, in words.
        class_sizes: The number of images of each class, by name, in order.
        read: From an image's number to its encoded bytes.
        locate: From an image's number to where a user can find it.
        groups: The class numbers of each group, by name. A flat dataset has none.
        meta_dataset: The benchmark's name for the dataset, if these are its classes and images exactly.
    """

    layout: str
    class_sizes: Mapping[str, int]
    read: Callable[[int], bytes]
    locate: Callable[[int], str]
    groups: Mapping[str, range] = dataclasses.field(default_factory=dict)
    meta_dataset: str | None = None

    @property
    def num_images(self) -> int:
        return sum(self.class_sizes.values())

    @property
    def description(self) -> str:
        groups = f" in {len(self.groups)} groups" if self.groups else ""
        return f"{self.num_images:,} images of {len(self.class_sizes)} classes{groups}, read as {self.layout}"
