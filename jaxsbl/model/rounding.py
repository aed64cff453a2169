"""Whether the precision suits a function of given parameters, such as a posterior.

Each check records its finding in the status: NEEDS_64_BITS where double precision would be
noticeably better, and OUT_OF_RANGE where this precision gives no answer at all.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, column_sums, diagonal, epsilon
from jaxsbl.model.factors import SensorFactor
from jaxsbl.model.problem import Problem
from jaxsbl.model.scaling import Scaled, Units, in_range
from jaxsbl.model.status import LOST, Status, first_fault, rounding_status

# Of a result, entries down to this share of the largest must stay within the dtype's range.
_WEAKEST = 1e-4
# Powers that differ by this factor hardly affect each other.
_APART = 100


def check_noise_level(scaled: Scaled, factor: SensorFactor | None = None) -> Scaled:
    """Check the noise against the data's power, and against Σ's if given its factor."""
    power, noise = scaled.problem.power, scaled.parameters.noise
    if factor is not None:
        # The diagonal of the triangular T gives the pivots of Σ.
        power = jnp.maximum(power, diagonal(factor.matrix).min(axis=-1) ** -2)
    status = rounding_status(epsilon(noise) * jnp.sqrt(power / noise))
    return scaled.refuse_if(status != 0, status)


def with_usable_noise(scaled: Scaled) -> Scaled:
    """The problem with its noise checked, and raised to the data's rounding if it was below that.

    A fit of noiseless data in double precision has such a noise, and may be applied under ``jit``
    in single precision. Raising it is harmless unless it swamps a block that stood clear of it.
    """
    problem, (gamma, noise, _) = lax.stop_gradient((scaled.problem, scaled.parameters))
    powers = _block_powers(problem, gamma, noise, scaled.units)
    total = jnp.maximum(problem.power, powers.sum(axis=-1))
    least = total * (epsilon(noise) / LOST) ** 2

    swamped = (powers > _APART * noise[:, None]) & (powers < _APART * least[:, None])
    cancelling = total > _APART * problem.power
    status = rounding_status(epsilon(noise) * jnp.sqrt(total / noise))
    harmless = (status == Status.OUT_OF_RANGE) & ~(swamped.any() | cancelling.any())
    status = first_fault((harmless, Status.NEEDS_64_BITS), (True, status))
    parameters = scaled.parameters._replace(noise=jnp.maximum(scaled.parameters.noise, least))
    return scaled._replace(parameters=parameters).refuse_if(status != 0, status)


def _block_powers(problem: Problem, gamma: Array, noise: Array, units: Units) -> Array:
    """Each block's part of tr Σ in each bin, or zeros if all are sure to be harmlessly small."""
    # Each sensor's rounding is its own, so only the lengths of the whitener's columns count.
    unit = units.data / units.source
    squares = abs2(unit * jnp.asarray(problem.dictionary.whitener))
    gains = jnp.sqrt(squares.sum(axis=1) if squares.ndim == 3 else squares)

    def exact() -> Array:
        strengths = column_sums(abs2(gains[..., None] / unit * problem.dictionary.matrix))
        return gamma * strengths.reshape(len(noise), problem.blocks, -1).sum(axis=-1)

    # That takes a pass over the dictionary. No entry exceeds its unit, and that often settles it.
    bound = gamma.sum() * problem.size * abs2(gains).sum(axis=-1)
    is_small = rounding_status(epsilon(noise) * jnp.sqrt(bound / noise)) == 0
    return lax.cond(is_small, lambda: jnp.zeros((len(noise), len(gamma)), gamma.dtype), exact)


def check_range(scaled: Scaled, variances: Array) -> Scaled:
    """Check that results which are variances of sources can be given in the user's units."""
    largest = jnp.max(variances)
    ends = scaled.units.user_gamma(jnp.stack([_WEAKEST * largest, largest]))
    return scaled.refuse_if((largest != 0) & ~in_range(ends).all(), Status.OUT_OF_RANGE)
