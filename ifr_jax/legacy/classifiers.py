"""The earlier versions of a saved classifier."""

import json
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from ifr_jax.legacy.results import with_attention

WHOLE_RANGE_DECODING = {"levels": [{"kind": "integer", "black": 0, "white": 65535}], "min_side": None}


def _record_pooling(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean, had no unlabelled images, and kept a method's kind apart from its fields."""

    def join(method: Any) -> Any:
        return method if isinstance(method, str) else {"method": method["kind"], **method["fields"]}

    settings = metadata["settings"] | {"method": join(metadata["settings"]["method"]), "pooling": "mean"}
    backbone = {"pooling": "mean"} | metadata["backbone"]
    return metadata | {
        "backbone": backbone,
        "method": join(metadata["method"]),
        "settings": settings,
        "num_unlabelled": 0,
    }


def _record_decoding(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 2 read 16 bits over their whole range, decoded every JPEG in full, and did not pad the support."""
    return metadata | {"decoding": WHOLE_RANGE_DECODING, "num_support": None}


def _record_names(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 3 did not read the classes' names."""
    return metadata | {"settings": metadata["settings"] | {"names": "False"}}


def _record_paths(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 4 kept neither the images' paths nor the form of what the method learned."""
    return metadata | {"paths": "None", "outline": None}


def _record_revision(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 5 did not record the method's revision, and its outline gave each named tuple's module."""
    given = metadata["settings"]["method"]
    settings = metadata["settings"] | {"method": given if isinstance(given, str) else with_attention(given)}
    outline = json.loads(re.sub(r'\["[\w.]+:', '["', json.dumps(metadata["outline"])))
    if metadata["method"].get("recipe") == 1:  # Its outline lacks the offsets that `complete_arrays` adds.
        outline = None
    return metadata | {"method": with_attention(metadata["method"]), "settings": settings, "outline": outline}


def complete_arrays(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds those that are stored today: the examples' signatures, and offsets for Pyramid's first recipe."""
    added = {}
    if "state:directions:0" in arrays and "state:present" in arrays:
        added["state:offsets"] = 0 * arrays["state:directions:0"][0]
    if "gallery:labels" in arrays and "gallery:digests" not in arrays:
        columns = signature_columns(arrays.get("gallery:thumbnails"), arrays.get("copies"))
        added |= {f"gallery:{name}": column for name, column in columns.items()}
    return {**added, **arrays}


def signature_columns(thumbnails: Any, copies: Any) -> dict[str, Any]:
    """Up to version 5 no image had a digest or a sketch. A digest of zeros means that it is unknown.

    A private classifier had no thumbnails to make sketches from, so each group of its copies gets one of noise.
    """
    import numpy as np

    if thumbnails is None:
        thumbnails = (np.random.default_rng(first).integers(0, 256, (64, 64, 3), np.uint8) for first in copies)
    sketches = np.array(list(map(pkgutil.resolve_name("ifr_jax.features.signatures:sketch_of"), thumbnails)))
    count = len(sketches)
    return {"digests": np.zeros((count, 16), np.uint8), "sketches": sketches, "is_guess": np.zeros(count, bool)}


STEPS = (_record_pooling, _record_decoding, _record_names, _record_paths, _record_revision)
