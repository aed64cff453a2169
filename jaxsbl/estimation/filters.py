"""Designing a spatial filter for each atom, and measuring what it passes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    diagonal,
    gram,
    matmul,
    principal_axes,
    pseudo_inverse,
    safe_divide,
)
from jaxsbl.model.dictionary import Dictionary
from jaxsbl.model.priors import mix_blocks
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.whitening import whiten

Design = Callable[[Problem, Parameters, Array], tuple[Array, Array]]
"""From atoms that are whitened by a covariance, to filters for data whitened so, and gains."""


def wiener(problem: Problem, parameters: Parameters, columns: Array) -> tuple[Array, Array]:
    """The filters of the posterior mean, Φ C Γ, given atoms that are whitened by Σ."""
    columns = mix_blocks(columns, problem.prior.correlation(parameters.prior))
    gain = jnp.broadcast_to(parameters.gamma, (len(columns), problem.blocks))
    return columns * problem.per_atom(parameters.gamma), gain


def unit_gain(problem: Problem, _: Parameters, columns: Array) -> tuple[Array, Array]:
    """Filters that pass their own block whole, and least of the covariance that is whitened."""
    if problem.size == 1:
        gain = safe_divide(1, column_sums(abs2(columns)))
        return columns * gain[:, None], gain
    rows = adjoint(columns).reshape(len(columns), problem.blocks, problem.size, problem.sensors)
    gains = pseudo_inverse(gram(rows))
    filters = adjoint(matmul(gains, rows).reshape(len(columns), -1, problem.sensors))
    return filters, diagonal(gains).sum(axis=-1)


def _measure(
    design: Design,
    problem: Problem,
    parameters: Parameters,
    whitener: Array,
    powers: Array | None = None,
) -> tuple[Array, ...]:
    """``powers`` is the diagonal of the whitened S, if that is all of it."""

    def per_block(sums: Array) -> Array:
        return sums.reshape(len(whitener), problem.blocks, problem.size).sum(axis=-1)

    filters, gain = design(problem, parameters, problem.dictionary.mapped(whitener).columns())
    if powers is None:
        power = column_sums(abs2(matmul(adjoint(matmul(whitener, problem.data)), filters)))
    else:
        power = matmul(powers[:, None], abs2(filters))
    against_white = matmul(adjoint(whitener), filters)
    noise_whitener = jnp.asarray(problem.dictionary.whitener)
    weights = whiten(
        adjoint(noise_whitener) if noise_whitener.ndim == 3 else noise_whitener, against_white
    )
    return weights, per_block(power), gain, per_block(column_sums(abs2(against_white)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def measure_filters(
    design: Design, problem: Problem, parameters: Parameters, whitener: Array
) -> tuple[Array, ...]:
    """The weights, and each block's power from the data, gain factor and power from unit noise."""
    if not problem.dictionary.needs_tiles:
        return _measure(design, problem, parameters, whitener)
    powers, axes = principal_axes(matmul(whitener, problem.data))
    whitener = matmul(adjoint(axes), whitener)

    def measure_tile(tile: Dictionary, first: Array) -> tuple[Array, ...]:
        gamma = lax.dynamic_slice_in_dim(parameters.gamma, first, tile.blocks)
        return _measure(
            design,
            replace(problem, dictionary=tile),
            parameters._replace(gamma=gamma),
            whitener,
            powers,
        )

    return problem.dictionary.over_tiles(measure_tile)


measure_filters.defjvp(lambda design, *pairs: jax.jvp(partial(_measure, design), *pairs))
