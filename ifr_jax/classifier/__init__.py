"""A classifier for a user's own images.

`classifier.py` has the scikit-learn estimator. The commands call the functions behind it, and so never wait for
scikit-learn to be imported: `fitting` makes a `Model`, `predicting` runs one, and `saving` stores one.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from flax import nnx

    from ifr_jax.core.method import Method
    from ifr_jax.storage.files import Location


class Settings(NamedTuple):
    """The arguments of `Classifier`, which describes them."""

    method: "str | Method"
    backbone: "Location | nnx.Module"
    image_size: int | None
    pooling: str | None
    names: bool | Mapping[Any, str]
    seed: int
    normal: Any = None
    false_alarms: float = 0.05

    @classmethod
    def of(cls, holder: Any) -> "Settings":
        """Reads them from the attributes of a `Classifier`, or of the parsed flags of `ifr fit`."""
        return cls(*(getattr(holder, name) for name in cls._fields))
