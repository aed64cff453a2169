"""Blocks of unequal sizes. Each is filled up to the largest with atoms of zeros, which add nothing
to Σ, so that the solvers see equal blocks. Only what counts a block's amplitudes needs its size.
"""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsbl.linalg import is_direct, is_traced, require_memory
from jaxsbl.model.parts import STATIC, pytree


@pytree
class Layout:
    """Where the user's atoms lie among those of the filled blocks."""

    sizes: Any
    """Of each block. They are values, so that lists of similar sizes share a compiled program."""
    typical: int = field(metadata=STATIC)
    """The mean size, to within a factor of 2."""

    @property
    def is_given(self) -> np.ndarray:
        """Which atoms of the filled blocks are the user's."""
        return (np.arange(self.sizes.max()) < self.sizes[:, None]).ravel()

    def spread(self, array: Any) -> Array:
        """An array whose last axis runs over the user's atoms, with zeros to fill the blocks."""
        is_given = self.is_given
        shape = (*array.shape[:-1], len(is_given))
        size = array.dtype.itemsize * int(np.prod(shape, dtype=object))
        require_memory(size, f"filling every block up to the largest, to a shape of {shape},")
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return xp.where(is_given, array[..., np.cumsum(is_given) - 1], array.dtype.type(0))

    def gathered(self, array: Array, axis: int) -> Array:
        """Undo `spread`, along any axis."""
        places = np.flatnonzero(self.is_given)
        if is_traced(array) or not is_direct():
            return jnp.take(array, places, axis)
        # JAX would compile a program for each new list of sizes.
        return jax.device_put(np.take(np.asarray(array), places, axis))


def check_sizes(shape: tuple[int, ...], size: int | tuple[int, ...]) -> tuple[int, Layout | None]:
    """The largest size of the blocks of a dictionary, and their layout if the sizes differ."""
    if not isinstance(size, tuple):
        if shape[-1] % size:
            raise ValueError(
                f"the atoms of a dictionary of shape {shape} do not split into blocks of {size}: "
                "for unequal blocks, give a list of sizes"
            )
        return size, None
    if sum(size) != shape[-1]:
        raise ValueError(
            f"the sizes of the blocks add up to {sum(size)}, but a dictionary of shape {shape} has "
            f"{shape[-1]} atoms"
        )
    largest = max(size)
    if min(size) == largest:
        return largest, None
    halvings = (largest * len(size) // sum(size)).bit_length() - 1
    return largest, Layout(np.array(size, np.int32), largest >> halvings)
