"""What solvers, priors and noise models have in common: they are immutable pytrees."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

import jax

T = TypeVar("T")

STATIC = {"static": True}
"""The metadata of a field that is part of a pytree's structure, so that a new value compiles."""


@dataclass_transform(frozen_default=True)
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass whose fields pass through JAX's transformations."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


@dataclass(frozen=True)
class Part:
    """The base of `Solver`, `Prior` and `Noise`."""

    _kind: type | None = field(default=None, kw_only=True, repr=False, metadata=STATIC)
    """JAX compares dataclass trees without their class, so a cache could run the wrong one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_kind", type(self))
