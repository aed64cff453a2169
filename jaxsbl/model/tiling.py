"""Passing over a large dictionary in tiles that stay in a CPU's cache."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import is_sharded
from jaxsbl.model.problem import Problem

R = TypeVar("R")

_TILE_ATOMS = 2048


def tile_size(problem: Problem) -> int:
    """Blocks in a tile."""
    return -(-_TILE_ATOMS // problem.size)


def is_large(problem: Problem) -> bool:
    """Whether a copy of the dictionary is worth avoiding."""
    return problem.blocks > 4 * tile_size(problem)


def needs_tiles(problem: Problem) -> bool:
    """Whether `over_tiles` pays."""
    return is_large(problem) and not is_sharded(problem.dictionary)


def over_tiles(function: Callable[[Problem, Array], R], problem: Problem) -> R:
    """Join ``function(tile, its first block)`` along last axes, which run over blocks or atoms.

    Do not differentiate it: reversing the loop would add a whole dictionary of zeros for each tile.
    """
    tile = tile_size(problem)

    def run(first: Array) -> R:
        return function(problem.slice(first, tile), first)

    def blank(part: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*part.shape[:-1], part.shape[-1] // tile * problem.blocks), part.dtype)

    def add_tile(number: Array, totals: R) -> R:
        first = jnp.minimum(number * tile, problem.blocks - tile)

        def place(total: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(total, part, part.shape[-1] // tile * first, -1)

        return jax.tree.map(place, totals, run(first))

    totals = jax.tree.map(blank, jax.eval_shape(run, 0))
    return lax.fori_loop(0, -(-problem.blocks // tile), add_tile, totals)
