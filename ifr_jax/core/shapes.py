"""Types that several modules share. The axes have the names that the package's docstring lists."""

from typing import Any, TypeAlias

from jaxtyping import Array, Float

Scalar: TypeAlias = float | Float[Array, ""]
"""A float field of a method: a Python number, or an array once it is traced."""

Features: TypeAlias = Any
"""What a readout keeps of N images: any pytree of arrays whose first axis is N."""

Maps: TypeAlias = Float[Array, "N H W C"]
"""Features that keep their positions."""

Images: TypeAlias = Float[Array, "N rows columns colours"]
"""A backbone's normalised input."""
