"""The folder that stands for each label."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ifr_jax.data.sources.listings import is_hidden
from ifr_jax.data.sources.text_files import compose_accents

MAX_NAME_BYTES = 200  # Most filesystems allow 255, and a number may follow.

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\<>:"|?*]|[. ]\Z')  # On some system, at least.
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?", re.IGNORECASE)


def folder_names(labels: Sequence[Any]) -> list[str]:
    """Returns a name of one part for each label, which every system keeps apart from the others, and `fit` reads.

    It is the label's text, where that will do. Other characters are written as in a URL, so `a/b` becomes `a%2Fb`.
    """
    texts, names, taken = list(map(str, labels)), {}, set()
    for place in sorted(range(len(texts)), key=lambda place: _safe(texts[place]) != texts[place]):
        safe = _safe(texts[place])
        candidates = itertools.chain([safe], (f"{safe} ({number})" for number in itertools.count(2)))
        names[place] = next(name for name in candidates if _as_stored(name) not in taken)
        taken.add(_as_stored(names[place]))
    return [names[place] for place in range(len(texts))]


def _safe(text: str) -> str:
    shortened = text.encode(errors="backslashreplace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = _UNSAFE.sub(lambda match: _escaped(match[0]), shortened) or "%"
    if is_hidden(name) or _WINDOWS_DEVICE.fullmatch(name):
        name = _escaped(name[0]) + name[1:]
    return name if len(name.encode()) <= MAX_NAME_BYTES else _safe(name[:-1])


def _escaped(character: str) -> str:
    return f"%{ord(character):02X}"


def _as_stored(name: str) -> str:
    """Windows and macOS ignore case, and macOS how accents are stored."""
    return compose_accents(name).casefold()
