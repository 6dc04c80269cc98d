"""The versions of each kind of stored thing, and the steps from one version to the next."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ifr_jax.errors import InputError

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of stored thing.

    Attributes:
        remedy: What to tell a user who gave something of another kind.
        upgrades: The first turns the JSON of version 1 into that of version 2, and so on. Only ever add to them.
        checked_from: The first version whose metadata was never written without a checksum, if there is one.
    """

    kind: str
    remedy: str
    upgrades: tuple[Upgrade, ...] = ()
    checked_from: int | None = None

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return 1 + len(self.upgrades)

    def upgrade(self, content: dict[str, Any], version: Any, source: object) -> dict[str, Any]:
        """Returns content of any earlier version as this release would have written it, and refuses a later one."""
        if version not in range(1, self.version + 1):
            raise InputError(f"{source} has format version {version}, not {self.version}; upgrade ifr_jax.")
        for upgrade in self.upgrades[int(version) - 1 :]:
            content = upgrade(content)
        return content
