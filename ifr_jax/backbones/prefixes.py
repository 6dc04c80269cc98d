"""Finds a network's tensors under the prefixes that wrappers put before their names."""

import re
from collections.abc import Collection

# PyTorch's own wrappers. All but the first may stand around any layer.
_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_USUAL_PREFIX = "backbone."


def without_wrappers(name: str) -> str:
    """Drops what compiling, sharding and data parallelism add to a name."""
    return _WRAPPERS.sub("", name)


def outermost_prefixes(names: Collection[str], markers: Collection[str]) -> list[str]:
    """Returns the prefixes, of the fewest parts, after which some name matches one of the regular expressions.

    If none does, the usual prefix counts wherever a name has it.
    """
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split), default=0)):
        marked = (parts for parts in split if any(re.fullmatch(marker, ".".join(parts[depth:])) for marker in markers))
        if prefixes := {"".join(f"{part}." for part in parts[:depth]) for parts in marked}:
            return sorted(prefixes)
    return [_USUAL_PREFIX] if any(name.startswith(_USUAL_PREFIX) for name in names) else []
