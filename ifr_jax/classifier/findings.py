"""What `fit` found, as an object and as text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import scipy.stats

from ifr_jax.data.labels import alike_labels
from ifr_jax.data.levels import Levels
from ifr_jax.text import spelled_out

_MAX_LINES, _MAX_CLASSES = 10, 50


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `fit` found. It prints as `ifr fit` does.

    Attributes:
        accuracy: The share of held-out images that were labelled as given; None if no class has two distinct images.
        confusions: (given label, predicted label, count), the commonest first.
        suspects: (image, given label, predicted label, its probability), the surest first.
        duplicates: Groups of images that look the same.
        layout: How a folder or CSV was read.
        levels: (kind of number, black, white) for the images of more than 8 bits, if there are any.
    """

    class_sizes: dict[Any, int]
    num_held_out: int
    accuracy: float | None
    confusions: list[tuple[Any, Any, int]]
    suspects: list[tuple[str, Any, Any, float]]
    duplicates: list[list[str]]
    layout: str | None = None
    levels: Sequence[tuple[Any, ...]] = ()

    def __repr__(self) -> str:
        lines = [self._classes(), *(f"It reads {Levels(*levels)}." for levels in self.levels), self._accuracy()]
        for title, items in self._sections().items():
            if items:
                lines += ["", f"{title}:", *(f"  {item}" for item in items[:_MAX_LINES])]
            if len(items) > _MAX_LINES:
                lines.append(f"  and {len(items) - _MAX_LINES} more")
        return "\n".join(map(spelled_out, lines))

    def _classes(self) -> str:
        sizes = self.class_sizes
        listed = [f"{label} ({size:,})" for label, size in sizes.items()]
        if len(listed) > _MAX_CLASSES:
            listed[_MAX_CLASSES:] = ["..."]
        read = f", read as {self.layout}" if self.layout else ""
        return f"{sum(sizes.values()):,} images of {len(sizes)} classes{read}: {', '.join(listed)}"

    def _accuracy(self) -> str:
        if not any(self.class_sizes.values()):
            return "Only the classes' names are used: accuracy is unknown, and probabilities are not calibrated."
        if self.accuracy is None:
            return "No class has two distinct images: accuracy is unknown, and probabilities are not calibrated."
        correct = round(self.accuracy * self.num_held_out)
        low, high = scipy.stats.binomtest(correct, self.num_held_out).proportion_ci(method="wilson")
        return (
            f"Cross-validated accuracy: {self.accuracy:.1%} of {self.num_held_out:,} images "
            f"(95% interval {low:.0%} to {high:.0%})."
        )

    def _sections(self) -> dict[str, list[str]]:
        alone = [str(label) for label, size in self.class_sizes.items() if size == 1]
        return {
            "Not tested, with only one image": alone if self.num_held_out else [],
            "Separate classes, though spelled alike": alike_labels(self.class_sizes),
            "Most often confused": [f"{given} taken for {other}: {count}" for given, other, count in self.confusions],
            "May be mislabelled": [f"{name}: {given}, but {p:.0%} {other}" for name, given, other, p in self.suspects],
            "Duplicates": [_equation(group) for group in self.duplicates],
        }


def _equation(group: list[str]) -> str:
    more = [f"{len(group) - _MAX_LINES:,} more"] if len(group) > _MAX_LINES else []
    return " = ".join([*group[:_MAX_LINES], *more])
