"""Translates what earlier releases stored into today's form, as it is opened.

No other package knows that there were earlier releases. Each step takes the JSON of one version of a format and returns
that of the next. It spells out its values, since a constant of the library may change where a stored file cannot.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ifr_jax.legacy import classifiers, results, training

Step = Callable[[dict[str, Any]], dict[str, Any]]

STEPS: dict[str, Sequence[Step]] = {
    "classifier": classifiers.STEPS,
    "results": results.STEPS,
    "training checkpoint": training.CHECKPOINT_STEPS,
    "evaluate.json": training.CONFIG_STEPS,
}
"""For each format that has had several versions. Its first step leads from version 1 to version 2."""


def translate(kind: str, content: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the content of a file of this format and version as today's release would have written it."""
    for step in STEPS.get(kind, ())[version - 1 :]:
        content = step(content)
    return content


def always_has_checksum(kind: str, version: int) -> bool:
    """Tells whether every Orbax folder of this version has a checksum of its metadata. The first release wrote none."""
    return kind != "backbone" and version >= 3
