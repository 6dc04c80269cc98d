"""When two spellings are probably one label."""

import collections
import decimal
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from ifr_jax.errors import first_few
from ifr_jax.text import from_text

_NUMBER = re.compile(r"[+-]?[0-9]{1,30}([.,][0-9]{0,30})?(e[+-]?[0-9]{1,3})?")
_UNSEEN = "Cf"  # Unicode's category of zero-width spaces, soft hyphens and marks of direction.
_MISSING_MARKS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-"})

_log = logging.getLogger(__name__)


def comparable(label: Any) -> str:
    """Returns the same text for labels that differ only in type, case, spacing, accents' storage or a number's form."""
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFKC", from_text(text)).casefold()
    text = "".join(character for character in text if unicodedata.category(character) != _UNSEEN)
    text = " ".join(text.split())
    if _NUMBER.fullmatch(text):
        return str(decimal.Decimal(text.replace(",", ".")).normalize(decimal.Context(decimal.MAX_PREC)))
    return text


def may_be_missing(label: Any) -> bool:
    """Tells whether this is how some program spells a value that it lacks. In lower case, `none` is often a class."""
    return str(label) == "None" or str(label).strip().casefold() in _MISSING_MARKS


def is_continuous(counts: Mapping[float, int]) -> bool:
    """Tells measurements from classes, given each number's images. Fractions that recur, such as sizes, are classes."""
    num_alone = sum(count == 1 for count in counts.values())
    return len(counts) > 2 and 2 * num_alone > len(counts) and any(number % 1 for number in counts)


def alike_labels(labels: Iterable[Any]) -> list[str]:
    """Spells out each group of distinct labels that are comparable, with escapes for what the eye would miss."""
    groups = collections.defaultdict(list)
    for label in labels:
        groups[comparable(label)].append(label)
    return [" and ".join(map(ascii, group)) for group in groups.values() if len(group) > 1]


def warn_of_alike(labels: Iterable[Any], source: str) -> None:
    """Names distinct labels that are probably meant as one."""
    if groups := alike_labels(labels):
        _log.warning(
            "In %s, labels that are spelled alike count as separate classes: %s. If they are one, spell them the same.",
            source,
            first_few(groups, "; "),
        )
