"""Results as they come: files under `parts/` that are written once, and each say whose results they hold.

A bucket cannot append to a file, and hosts cannot share one. Gzip's checksum shows a part that was cut short.
"""

import gzip
import json
import logging
import zlib
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from ifr_jax.core.errors import InputError
from ifr_jax.evaluation.files import to_json, write_whole
from ifr_jax.evaluation.results import EpisodeResult

FORMAT_VERSION = 1
"""Of a whole work folder."""

FOLDER, _SUFFIX = "parts", ".json.gz"

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Some results, and the entries of a summary that describe their experiment."""

    experiment: dict[str, Any]
    results: list[EpisodeResult]


def part_path(workdir: epath.Path, name: str) -> epath.Path:
    """Returns where the part of this name is kept."""
    return workdir / FOLDER / (name + _SUFFIX)


def write_part(path: epath.Path, experiment: Mapping[str, Any], results: Sequence[EpisodeResult]) -> None:
    """Stores results under a path from `part_path`."""
    content = {
        "format_version": FORMAT_VERSION,
        "experiment": experiment,
        "columns": EpisodeResult._fields,
        "results": results,
    }
    write_whole(path, gzip.compress(to_json(content), compresslevel=6))


def read_part(path: epath.Path) -> Part | None:
    """Returns the part, or None if it is damaged."""
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
        check_version(content, path)
        rows = [EpisodeResult(**dict(zip(content["columns"], row, strict=True))) for row in content["results"]]
        return Part(content["experiment"], rows)
    except (EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError, KeyError, TypeError):
        _log.warning("%s is damaged, so its results count as not yet computed.", path)
        return None


def read_parts(workdir: epath.Path, known: Container[epath.Path] = ()) -> dict[epath.Path, Part | None]:
    """Returns every part but the known ones, oldest first."""

    def listed() -> list[epath.Path]:
        found = (workdir / FOLDER).iterdir() if (workdir / FOLDER).is_dir() else []
        return sorted(path for path in found if path.name.endswith(_SUFFIX) and not path.name.startswith("."))

    paths = listed()
    try:
        return {path: read_part(path) for path in paths if path not in known}
    except FileNotFoundError:
        if listed() == paths:
            raise
        return read_parts(workdir, known)  # The run has just finished, and merged its parts.


def check_version(content: Mapping[str, Any], path: epath.Path) -> None:
    """Refuses a file of a later release."""
    if content["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {content['format_version']}, not {FORMAT_VERSION}; upgrade ifr_jax."
        )
