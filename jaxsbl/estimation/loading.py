"""Whitening the data's own covariance, with a load on its diagonal."""

import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import Whitener, adjoint, follow_whitener, gram, principal_axes
from jaxsbl.model.problem import Problem
from jaxsbl.model.scaling import ZERO_NOISE


def whiten_loaded(problem: Problem, load: Array, rounding: float) -> tuple[Array, Array]:
    """A whitener of S + ``load`` I, and which bins were singular, and so took the least load.

    Eigenvalues below ``rounding`` times the largest count as zero.
    """
    values, vectors = principal_axes(problem.data)
    largest = values[:, :1]
    rank = jnp.sum(values + load[:, None] > rounding * largest, axis=-1)
    singular = (rank < problem.rank) & (problem.power > 0)
    load = jnp.where(singular, ZERO_NOISE * problem.least_noise, load)
    values += load[:, None]
    # Directions that hold nothing at all may take any positive variance.
    values = jnp.where(values > rounding * largest, values, jnp.where(largest > 0, largest, 1))
    whitener = Whitener(adjoint(vectors) / jnp.sqrt(values)[..., None], jnp.zeros_like(load))
    loaded = gram(problem.data) + load[:, None, None] * problem.identity
    return follow_whitener(whitener, loaded).matrix, singular
