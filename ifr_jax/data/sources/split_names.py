"""Which names of folders, lists and cells stand for a split."""

import collections
import logging
import re
from collections.abc import Collection, Iterable

from ifr_jax.data.dataset import SPLIT_NAMES
from ifr_jax.errors import InputError

SPLITS = {name: split for split, names in SPLIT_NAMES.items() for name in names}
"""From each usual name to its split."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLER = r"(?:meta|images?|imgs?|photos|pictures|files|data|set|split|labels?|list|v)*"
_SPLIT_WORD = re.compile(f"{_FILLER}({'|'.join(SPLITS)}){_FILLER}")

_log = logging.getLogger(__name__)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each name that stands for one.

    `train` and `train_images` do. `cars_train` and `train2017` do only beside the like for another split, so that
    `bullet_train`, or `test1` and `test2`, can be classes.
    """
    parsed = {name: found for name in names if (found := _parse(name))}
    splits_with = collections.defaultdict(set)
    for split, rest in parsed.values():
        splits_with[rest].add(split)
    return {
        name: split
        for name, (split, rest) in parsed.items()
        if len(splits_with[rest]) > 1 or not (rest or re.search("[0-9]", name))
    }


def choose_split(found: Collection[str], wanted: str, source: str, remedy: str) -> str:
    """Returns the split to read. Where only one has labels, it may stand in for another, but is never trained on."""
    if wanted in found:
        return wanted
    if len(found) > 1 or wanted == "train":
        raise InputError(f"{source} has no {wanted} split, only {' and '.join(sorted(found))}; {remedy}.")
    (only,) = found
    _log.warning("%s has labels only for the %s split, which is read in place of %s.", source, only, wanted)
    return only


def _parse(name: str) -> tuple[str, tuple[str, ...]] | None:
    """Returns the split that one of a name's words stands for, and the other words that say anything."""
    words = [word.lower() for word in _WORD.findall(name)]
    matches = {word: match for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    if len(matches) != 1:
        return None
    ((split_word, match),) = matches.items()
    return SPLITS[match[1]], tuple(word for word in words if word != split_word and not re.fullmatch(_FILLER, word))
