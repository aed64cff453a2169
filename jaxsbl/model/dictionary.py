"""The dictionary Φ, as the solvers use it: whitened, a few blocks at a time, or tile by tile."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg import is_for_batch, is_sharded, matmul, on_accelerator
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.unequal import Layout
from jaxsbl.model.whitening import whiten

R = TypeVar("R")

# A tile of this many atoms stays in a CPU's cache.
_TILE_ATOMS = 2048
# Each tile costs an accelerator several launches, so its tiles serve only to bound the memory.
# These are the bytes of one for a single fit, and for each member of a batch.
_SINGLE_TILE_BYTES, _MEMBER_TILE_BYTES = 2**28, 2**24


@pytree
class Dictionary:
    """The product of a whitener and a matrix, which is formed only for the columns in use.

    That spares a copy of the one large array, and lets trials share it whatever their noise.
    """

    matrix: Array
    """Of shape (bins, sensors, atoms)."""
    whitener: Array | None
    """Of shape (bins, sensors, sensors), or its diagonal. None stands for the identity."""
    size: int = field(metadata=STATIC)
    """Atoms in a block."""
    dtype: np.dtype = field(metadata=STATIC)
    """Of the whitened columns."""
    constants: Array | None = None
    """Which atoms the user gave as constant over the sensors, like a regression's intercept."""
    layout: Layout | None = None
    """The true sizes of the blocks, if they differ."""

    @property
    def blocks(self) -> int:
        return self.matrix.shape[2] // self.size

    @property
    def is_small(self) -> bool:
        """Whether finding the support would take as long as using every block."""
        return self.matrix.size <= 2**15 and not self.is_large

    @property
    def is_large(self) -> bool:
        """Whether a whitened copy is worth avoiding."""
        return self.matrix.shape[2] > 4 * _TILE_ATOMS

    @property
    def has_many_tiles(self) -> bool:
        """Whether it is large, and more than the device should whiten at once."""
        return self.is_large and self.matrix.shape[2] > self._tile_atoms

    @property
    def needs_tiles(self) -> bool:
        """Whether `over_tiles` pays."""
        return self.has_many_tiles and not is_sharded(self.matrix)

    @property
    def _tile_atoms(self) -> int:
        if not on_accelerator():
            return _TILE_ATOMS
        bins, sensors, _ = self.matrix.shape
        atom_bytes = bins * sensors * np.dtype(self.dtype).itemsize
        tile_bytes = _MEMBER_TILE_BYTES if is_for_batch() else _SINGLE_TILE_BYTES
        return max(tile_bytes // atom_bytes, _TILE_ATOMS)

    def columns(self) -> Array:
        """The whitened atoms."""
        atoms = self.matrix.astype(self.dtype)
        return atoms if self.whitener is None else whiten(self.whitener, atoms)

    def holding(self, columns: Array) -> "Dictionary":
        """The dictionary of the same blocks whose whitened atoms are ``columns``."""
        return replace(self, matrix=columns, whitener=None)

    def mapped(self, rows: Array) -> "Dictionary":
        """The dictionary multiplied on the left by a matrix for each bin."""
        if self.whitener is None:
            return replace(self, whitener=rows)
        if self.whitener.ndim == 2:
            return replace(self, whitener=rows * self.whitener[:, None])
        return replace(self, whitener=matmul(rows, self.whitener))

    def atoms_of(self, blocks: Array) -> Array:
        """The indices of the atoms in the listed blocks."""
        return (blocks[:, None] * self.size + jnp.arange(self.size)).ravel()

    def take(self, blocks: Array) -> "Dictionary":
        """Only the listed blocks."""
        take = partial(jnp.take, indices=self.atoms_of(blocks), axis=-1, mode="clip")
        matrix, constants = jax.tree.map(take, (self.matrix, self.constants))
        layout = jax.tree.map(lambda sizes: sizes[blocks], self.layout)
        return replace(self, matrix=matrix, constants=constants, layout=layout)

    def over_tiles(self, function: Callable[["Dictionary", Array], R]) -> R:
        """Join ``function(tile, its first block)`` along last axes, which run over blocks or atoms.

        Do not differentiate it: the reversed loop would add a dictionary of zeros for each tile.
        """
        tile = min(-(-self._tile_atoms // self.size), self.blocks)

        def run(first: Array) -> R:
            matrix = lax.dynamic_slice_in_dim(self.matrix, first * self.size, tile * self.size, 2)
            return function(replace(self, matrix=matrix, constants=None, layout=None), first)

        def blank(part: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((*part.shape[:-1], part.shape[-1] // tile * self.blocks), part.dtype)

        def add_tile(number: Array, totals: R) -> R:
            first = jnp.minimum(number * tile, self.blocks - tile)

            def place(total: Array, part: Array) -> Array:
                start = part.shape[-1] // tile * first
                return lax.dynamic_update_slice_in_dim(total, part, start, -1)

            return jax.tree.map(place, totals, run(first))

        totals = jax.tree.map(blank, jax.eval_shape(run, 0))
        return lax.fori_loop(0, -(-self.blocks // tile), add_tile, totals)
