from tests.shape_checks import check_shapes

__all__ = ["check_shapes"]  # pyproject.toml has jaxtyping look for it here.
