"""Whitening the data's own covariance, with a load on its diagonal."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import (
    Whitener,
    abs2,
    adjoint,
    coordinates,
    follow_whitener,
    gram,
    principal_axes,
    sequential_on_cpu,
    solve_upper,
)
from jaxsbl.model.problem import Problem
from jaxsbl.model.scaling import ZERO_NOISE


def whiten_loaded(problem: Problem, load: Array, rounding: float) -> tuple[Array, Array]:
    """A whitener of S + ``load`` I, and which bins were singular, and so took the least load.

    Eigenvalues below ``rounding`` times the largest count as zero.
    """
    frame, singular = sequential_on_cpu(partial(_whiten, rounding))(problem, load)
    load = _at_least(problem, load, singular)
    loaded = gram(problem.data) + load[:, None, None] * problem.identity
    return follow_whitener(Whitener(frame, jnp.zeros_like(load)), loaded).matrix, singular


def _whiten(rounding: float, problem: Problem, load: Array) -> tuple[Array, Array]:
    """By a triangular root, several times faster, unless that leaves the rank in doubt."""
    root = jnp.concatenate([problem.data, jnp.sqrt(load)[:, None, None] * problem.identity], -1)
    frame = adjoint(solve_upper(coordinates(adjoint(root)), problem.identity))
    regular = rounding * problem.power * abs2(frame).sum(axis=(1, 2)) < 1
    by_axes = partial(_whiten_by_axes, rounding, problem, load)
    return lax.cond(regular.all(), lambda: (frame, jnp.zeros_like(regular)), by_axes)


def _whiten_by_axes(rounding: float, problem: Problem, load: Array) -> tuple[Array, Array]:
    values, vectors = principal_axes(problem.data)
    largest = values[:, :1]
    rank = jnp.sum(values + load[:, None] > rounding * largest, axis=-1)
    singular = (rank < problem.rank) & (problem.power > 0)
    values += _at_least(problem, load, singular)[:, None]
    # Directions that hold nothing at all may take any positive variance.
    values = jnp.where(values > rounding * largest, values, jnp.where(largest > 0, largest, 1))
    return adjoint(vectors) / jnp.sqrt(values)[..., None], singular


def _at_least(problem: Problem, load: Array, singular: Array) -> Array:
    return jnp.where(singular, ZERO_NOISE * problem.least_noise, load)
