"""A `Problem` whose dictionary is a `Transform`: whitened, and with blocks of about unit norm."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, adjoint, epsilon, safe_divide, safe_sqrt
from jaxsbl.model.dictionary import Dictionary
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import Units, scale
from jaxsbl.model.status import first_fault, is_invalid
from jaxsbl.model.transform import Purpose, fixed_key
from jaxsbl.model.whitening import whiten

# The probes that test whether the atoms have equal norms, and that measure them if not.
_FEW_PROBES, _MANY_PROBES = 16, 256
# In single precision, rounding moves q/s by about 1e-4 when the noise is this many epsilons of the
# data's mean power. Unlike a factorisation's, that error does not grow with the number of sensors.
_LEAST_NOISE = 8
# This stands for epsilon in double precision, where the function's own constants may be single.
_FINEST = 1e-12


@pytree
class Products(Dictionary):
    """A `Dictionary` that has no columns to give."""

    matrix: Any
    """A `Transform`."""
    scales: Any = None
    """The factor on each atom that gives its block a mean squared norm of 1, or 0 for zeros."""
    norms: Any = None
    """The squared norm of each atom, once whitened and scaled. It is an estimate."""

    @property
    def blocks(self) -> int:
        return self.matrix.shape[1] // self.size

    def apply(self, amplitudes: Array) -> Array:
        """Φ x for each row x."""
        return self._whitened(self.whitener, self.matrix.apply(amplitudes * self.scales))

    def adjoint(self, data: Array) -> Array:
        """Φᴴ y for each row y."""
        whitener = jnp.asarray(self.whitener)
        whitener = whitener if whitener.ndim == 2 else adjoint(whitener)
        return self.matrix.adjoint(self._whitened(whitener, data)) * self.scales

    @staticmethod
    def _whitened(whitener: Any, rows: Array) -> Array:
        return rows * whitener if whitener.ndim == 2 else whiten(whitener, rows.T[None])[0].T


class Setting(NamedTuple):
    """`Scaled`, for a `Transform`."""

    problem: Problem
    parameters: Parameters
    units: Units
    """Its ``source`` is the unit of each block."""
    status: Array
    is_raised: Array
    """Whether a given noise other than 0 was too small for the precision, and has been raised."""
    size: Array
    """Of the user's atoms, by which the dictionary's whitener is divided."""


def least_noise(problem: Problem) -> Array:
    """The smallest variance that the precision resolves."""
    share = _LEAST_NOISE * max(epsilon(problem.rank), _FINEST)
    return share * safe_divide(problem.power, problem.rank)[0]


def set_up(inputs: Inputs, gamma: Array | None = None) -> Setting:
    """Check the values, whiten by a given noise, and estimate the norms of the atoms."""
    transform: Any = inputs.dictionary
    gamma = jnp.zeros(inputs.blocks, inputs.real_dtype) if gamma is None else gamma
    fault, size = lax.stop_gradient(transform).tried()
    # All that `scale` needs of the dictionary is its number of rows and the size of its entries.
    size = jnp.where((fault == 0) & (size > 0), size, 1).astype(inputs.real_dtype)
    one_block = jnp.full((transform.shape[0], inputs.prior.size), size)
    problem, parameters, units, status = scale(replace(inputs, dictionary=one_block), gamma)
    status = first_fault((fault != 0, fault), (True, status))
    dense, is_valid = problem.dictionary, ~is_invalid(status)
    products = Products(transform, dense.whitener, dense.size, dense.dtype, None, dense.layout, 1.0)

    squares = jnp.where(is_valid, _squared_norms(lax.stop_gradient(products)), 0)
    sizes = jnp.asarray(problem.amplitudes, squares.dtype)
    lengths = safe_sqrt(squares.reshape(-1, dense.size).sum(axis=1) / sizes)
    scales = problem.per_atom(safe_divide(1, lengths))
    products = replace(products, scales=scales, norms=squares * scales * scales)
    problem = replace(problem, dictionary=products, data=problem.data * is_valid, courses=None)
    units = units._replace(source=units.source / jnp.where(lengths > 0, lengths, 1))

    # `scale` gives a noise of 0 the least level of a factorisation, which is far more than this.
    noise, least = parameters.noise, lax.stop_gradient(least_noise(problem))
    is_zero = inputs.is_noise_given and jnp.all(jnp.asarray(inputs.noise) == 0)
    is_raised = inputs.is_noise_given & jnp.logical_not(is_zero) & jnp.any(2 * noise < least)
    noise = jnp.where((is_zero | is_raised) & (least > 0), least, noise)
    parameters = Parameters(parameters.gamma * lengths * lengths, noise, parameters.prior)
    return Setting(problem, parameters, units, status, is_raised, size)


def _squared_norms(products: Products) -> Array:
    """The mean of |Φᴴ z|² over white vectors z, which is pooled if the atoms seem alike."""
    sensors, atoms = products.matrix.shape

    def add_probe(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, total = state
        probe = jax.random.normal(fixed_key(Purpose.NORMS, count), (1, sensors), products.dtype)
        return count + 1, total + abs2(products.adjoint(probe))[0]

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        count, total = state
        is_enough = lax.cond(count == _FEW_PROBES, _are_alike, lambda *_: False, total, degrees)
        return ~is_enough & (count < _MANY_PROBES)

    degrees = _FEW_PROBES * (2 if products.dtype.kind == "c" else 1)
    zeros = jnp.zeros(atoms, jnp.finfo(products.dtype).dtype)
    count, total = lax.while_loop(is_unfinished, add_probe, (jnp.int32(0), zeros))
    is_used = _is_used(total)
    pooled = jnp.mean(total, where=is_used)
    total = jnp.where(count == _FEW_PROBES, pooled, total)
    return jnp.where(is_used, total / count.astype(total.dtype), 0)


def _is_used(squares: Array) -> Array:
    """Which atoms are more than the rounding of a transform leaves in a column of zeros."""
    return squares > (8 * epsilon(squares)) ** 2 * squares.max()


def _are_alike(squares: Array, degrees: Array) -> Array:
    """Whether the values could be χ² variables with these degrees of freedom and one scale."""
    is_used = _is_used(squares)
    ratios = jnp.where(is_used, squares / jnp.mean(squares, where=is_used), 1)
    spread = jnp.mean((ratios - 1) ** 2, where=is_used) - 2 / degrees
    # This is Chernoff's bound on minus the logarithm of each ratio's chance.
    surprise = degrees / 2 * (ratios - 1 - jnp.log(ratios))
    return (spread < 0.02) & (surprise.max() < jnp.log(len(squares)) + 5)
