"""Models: how parameters turn rows of X into scores."""

from jaxerm.pytree import pytree

__all__ = ["Linear"]


@pytree
class Linear:
    """The score is `X @ coef + intercept`."""
