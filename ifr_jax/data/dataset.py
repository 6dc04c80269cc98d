"""The `Dataset` that every source gives, and the checks on how its labels are spelled."""

import bisect
import collections
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ifr_jax.text import label_key

SPLIT_NAMES = {
    "test": ("test", "testing", "meta-test"),
    "valid": ("val", "valid", "validation", "meta-val"),
    "train": ("train", "training", "meta-train"),
}
"""The splits, and what a folder or TFDS may call each."""

_NUMBER = re.compile(r"[+-]?[0-9]{1,15}([.,][0-9]*)?")
_QUOTE = r"['\"\u2018-\u201e]"
_LOOSE_MARKS = re.compile(rf"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\w)[.,;:?]+$|^{_QUOTE}|{_QUOTE}$|\*\*|</?\w+>|&nbsp")
_NO_LABEL = re.compile(
    r"|n/a|<na>|\\n|_?(no[ _-]?labels?|(un|not[ _-]?)(labell?ed|sorted|annotated)|to[ _-]?(label|sort))"
    r"([ _-]?(images|imgs|photos|pictures|data))?"
)
_MAYBE_NO_LABEL = re.compile(
    r"na|nan|null|tbd|\?+|\.+|\"|[-\u2013\u2014]+|#n/[abd]|#nv|#[¡¿]?[^\W\d_]{3,}(/0)?[!?]|###+|err:.+"
)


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
        nodes: If the classes are the leaves of a graph, the class numbers under each inner node, by its name.
        stamp: From an image's number to a cheap fingerprint, such as its file's size and time; or to None.
        folder_sizes: If the classes are the innermost folders, the sizes of those, counting empty folders too.
            A trained classification head has an output for each.
        empty_classes: The names of class folders that hold nothing.
        class_stamp: If each class is one file, from a class's number to such a fingerprint of all its images at once.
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
    empty_classes: Sequence[str] = ()
    class_stamp: Callable[[int], str | None] | None = None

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
    """Maps an image's number to (its class's number, its position within that class)."""

    def __init__(self, class_sizes: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(class_sizes)]

    def __call__(self, image: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._starts, image) - 1
        return number, int(image) - self._starts[number]


def spans(sizes: Mapping[str, int]) -> dict[str, range]:
    """Returns consecutive ranges of these sizes, starting at 0: {a: 2, b: 3} gives range(0, 2) and range(2, 5)."""
    ends = itertools.accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def compose_accents(name: str) -> str:
    """Returns the text in Unicode's NFC form. macOS stores a letter and its accent as two characters."""
    return unicodedata.normalize("NFC", name)


def loose_key(label: Any) -> str:
    """Returns the same key for labels that may be one class, such as `a` and `A`, `07` and `7`, or `box.` and `box`."""
    text = label_key(label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)).lower()
    return str(float(text.replace(",", "."))) if _NUMBER.fullmatch(text) else _LOOSE_MARKS.sub("", text)


def is_no_label(label: str) -> bool:
    """Tells whether a cell or a folder's name plainly says that its images have no label."""
    return bool(_NO_LABEL.fullmatch(label_key(label)))


def may_be_missing(label: Any) -> bool:
    """Tells whether a label may be a missing value or a class, as "NA" and "None" may. "none" is a class."""
    return str(label) == "None" or bool(_MAYBE_NO_LABEL.fullmatch(label_key(str(label))))


def class_of_each(labels: Iterable[str], spelling: str | None) -> dict[str, str]:
    """Maps each label to its class's commonest spelling, or to "" if it stands for no label.

    With the spelling "exact" each label is a class, and with "loose" whatever may be one class, or none, is so.
    """
    counts = collections.Counter(labels)
    if spelling == "exact":
        return {label: label for label in counts}
    key = loose_key if spelling else label_key
    rarest_first = sorted(counts, key=lambda label: (counts[label], -len(label), label.isascii(), label))
    names = {key(label): label for label in rarest_first}
    missing = {label for label in counts if is_no_label(label) or (spelling and may_be_missing(label))}
    return {label: "" if label in missing else names[key(label)] for label in counts}


def is_continuous(counts: Mapping[float, int]) -> bool:
    """Tells whether numeric labels look like measurements, given the number of images with each.

    They do if some are fractional and most occur only once.
    """
    num_alone = sum(count == 1 for count in counts.values())
    return len(counts) > 2 and 2 * num_alone > len(counts) and any(number % 1 for number in counts)


def alike_groups(labels: Iterable[Any], key: Callable[[Any], str] = loose_key) -> list[list[Any]]:
    """Returns each group of distinct labels that have the same key."""
    groups = collections.defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[key(label)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def alike_labels(labels: Iterable[Any]) -> list[str]:
    """Returns text such as `'Box' and 'box'` for each group of labels that may be one class."""
    return [" and ".join(map(ascii, group)) for group in alike_groups(labels)]
