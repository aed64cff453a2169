"""From a user's arrays to a `Problem` with entries near 1, and from its answer back."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    Whitener,
    abs2,
    compress,
    correlation_spectrum,
    epsilon,
    follow_root,
    gram,
    identity_like,
    shard_automatically,
)
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status, first_fault
from jaxsbl.model.whitening import (
    is_covariance,
    is_hermitian,
    stored_precision,
    whiten,
    whiten_covariance,
    whiten_variances,
)

# A noise of 0 stands for this multiple of the least that the precision resolves.
ZERO_NOISE = 4.0
# Losing a γ moves q/s by about γ s, which below this is far inside any default tolerance.
_NEGLIGIBLE = 1e-5


class Units(NamedTuple):
    """What 1 means in a scaled problem. Variances divide by amplitudes twice, to stay in range."""

    data: Array
    source: Array
    noise: Array
    """The noise at level 1, in units of ``data`` squared, and in the user's form with bins."""
    log_det: Array
    """Of ``noise``."""

    def scale_gamma(self, gamma: Array) -> Array:
        return gamma / self.source / self.source

    def user_gamma(self, gamma: Array) -> Array:
        return gamma * self.source * self.source

    def user_noise(self, level: Array) -> Array:
        level = jnp.expand_dims(level, tuple(range(1, self.noise.ndim)))
        return level * self.noise * self.data * self.data

    def user_cost(self, cost: Array, problem: Problem) -> Array:
        return cost + jnp.sum(self.log_det + 2 * problem.rank * jnp.log(self.data))

    def can_express(self, parameters: Parameters, s: Array) -> Array:
        """Whether the noise and every γ that matters stay within the dtype in the user's units."""
        gamma, noise = self.user_gamma(parameters.gamma), self.user_noise(parameters.noise)
        noise = jnp.abs(noise).reshape(len(noise), -1).max(axis=1)
        unmeasured = jnp.all(self.noise.reshape(len(noise), -1) == 0, axis=1)
        negligible = (parameters.gamma * s < _NEGLIGIBLE) & jnp.isfinite(gamma)
        return jnp.all(in_range(gamma) | negligible) & jnp.all(in_range(noise) | unmeasured)


class Scaled(NamedTuple):
    """A problem, its parameters, its units, and what was wrong with the inputs, if anything."""

    problem: Problem
    parameters: Parameters
    units: Units
    status: Array

    def refuse_if(self, happened: ArrayLike, status: ArrayLike) -> "Scaled":
        """Record a fault, unless there is one already that is more than a doubt of precision."""
        graver = (self.status != 0) & (self.status != Status.NEEDS_64_BITS)
        faults = (graver, self.status), (happened, status), (True, self.status)
        return self._replace(status=first_fault(*faults))

    def shortened(self) -> "Scaled":
        """See `Problem.shortened`. It suits whatever has no axis of sensors in its result."""
        return self._replace(problem=self.problem.shortened())


def scale(inputs: Inputs, gamma: Array | None = None) -> Scaled:
    """Scale and whiten. Without ``gamma`` it is 0, and without a noise all the data is noise."""
    inputs, gamma = jax.tree.map(shard_automatically, (inputs, gamma))
    gamma = jnp.zeros(inputs.blocks, inputs.real_dtype) if gamma is None else gamma
    # Many snapshots are read once, and their root stands for them in the checks.
    samples = inputs.add_bins(inputs.data)
    samples = samples.reshape(*samples.shape[:2], -1)
    wide = samples.shape[2] > samples.shape[1]
    summary = compress(samples) / inputs.snapshots**0.5 if wide else samples
    data_finite, noise_finite = _is_finite(summary), _is_finite(inputs.noise)
    rho_valid = inputs.rho is None or (inputs.rho >= 0) & (inputs.rho <= 1)
    gamma_valid = jnp.all(jnp.isfinite(gamma) & (gamma >= 0))
    # An invalid trial becomes a harmless one, or its NaN would reach the gradient of a whole batch.
    inputs = replace(
        inputs,
        # XLA would take seconds to fold the sums over a dictionary that is a constant.
        dictionary=lax.optimization_barrier(inputs.dictionary),
        noise=None if inputs.noise is None else jnp.where(noise_finite, inputs.noise, 1),
    )
    samples, summary = (jnp.where(data_finite, x, 0) for x in (samples, summary))
    rho = None if inputs.rho is None or inputs.size == 1 else jnp.where(rho_valid, inputs.rho, 0)

    atom_unit = _largest(inputs.dictionary).astype(inputs.real_dtype)
    data_unit = _largest(summary) ** (0.5 if inputs.is_covariance else 1)
    if inputs.noise is not None:
        data_unit = jnp.maximum(data_unit, jnp.sqrt(_largest(inputs.noise)))
    atom_unit, data_unit = (jnp.where(unit == 0, 1, unit) for unit in (atom_unit, data_unit))

    if wide:
        covariance = gram(samples / data_unit) / inputs.snapshots
        root, data_status = follow_root(summary / data_unit, covariance), first_fault()
    else:
        root, data_status = _data_root(inputs, samples / data_unit, data_unit)
    level, noise, whitener, noise_valid = _split_noise(inputs, data_unit, root)
    units = Units(data_unit, data_unit / atom_unit, noise, whitener.log_det)
    problem = Problem(
        dictionary=inputs.add_bins(inputs.dictionary),
        whitener=whitener.matrix / atom_unit,
        data=whiten(whitener.matrix, root),
        size=inputs.size,
        snapshots=inputs.snapshots,
        resolution=inputs.resolution,
        learn_rho=inputs.learn_rho,
        independence=inputs.independence,
    )
    status = first_fault(
        (~_is_finite(inputs.dictionary), Status.BAD_DICTIONARY),
        (~data_finite, Status.BAD_DATA),
        (data_status != 0, data_status),
        (~(noise_finite & noise_valid), Status.BAD_NOISE),
        (jnp.logical_not(rho_valid), Status.BAD_RHO),
        (~gamma_valid, Status.BAD_GAMMA),
    )
    gamma = units.scale_gamma(jnp.where(gamma_valid, gamma, 0))
    return Scaled(problem, Parameters(gamma, level, rho), units, status)


def _largest(array: Array) -> Array:
    """The largest real or imaginary part, which is quicker to find than the largest modulus."""
    array = lax.stop_gradient(array).astype(jnp.result_type(array, float))
    return jnp.maximum(jnp.abs(array.real), jnp.abs(array.imag)).max()


def in_range(variances: Array) -> Array:
    """Whether each variance has neither underflowed nor overflowed."""
    return (variances >= jnp.finfo(variances.dtype).tiny) & jnp.isfinite(variances)


def _is_finite(array: Array | None) -> Array:
    # XLA's maximum can skip a NaN, and isfinite of a large array would be stored.
    if array is None:
        return jnp.array(True)
    return jnp.isfinite(jnp.sum(array, dtype=jnp.result_type(array, jnp.float32)))


def _data_root(inputs: Inputs, samples: Array, unit: Array) -> tuple[Array, Array]:
    """A root of S, from a covariance or few snapshots divided by ``unit``, and a status."""
    if inputs.is_covariance:
        covariance = samples / unit
        spectrum = correlation_spectrum(covariance)
        fault = ~is_covariance(covariance, spectrum), Status.BAD_COVARIANCE
        return follow_root(spectrum.root(), covariance), first_fault(fault)

    bare = jnp.array(False)
    if samples.shape[1] == samples.shape[2] > 1:
        bare = is_hermitian(samples, jnp.abs(samples).max()) & jnp.any(samples != 0)
    return samples / inputs.snapshots**0.5, first_fault((bare, Status.BARE_COVARIANCE))


def _split_noise(inputs: Inputs, unit: Array, root: Array) -> tuple[Array, Array, Whitener, Array]:
    """The noise as a level for each bin times a form, the form's whitener, and its validity."""
    bins, sensors = root.shape[:2]
    powers = jnp.sum(abs2(root), axis=-1)
    resolution = ZERO_NOISE * max(epsilon(root), inputs.resolution) * powers
    noise = powers.mean(axis=-1) if inputs.noise is None else inputs.noise / unit / unit

    if inputs.noise is None or noise.ndim <= len(inputs.bin_shape):
        level = jnp.where(noise == 0, resolution.sum(axis=-1), noise)
        # A bin with neither data nor noise was not measured.
        form = (level != 0).astype(level.dtype)
        whitener = whiten_variances(jnp.broadcast_to(form[:, None], (bins, sensors)))
        return jnp.where(level > 0, level, 1), form, whitener, jnp.all(noise >= 0)

    noise, level = inputs.add_bins(noise), jnp.ones(bins, powers.dtype)
    if noise.ndim == 2:
        form = jnp.where(noise == 0, sensors * resolution, noise)
        return level, form, whiten_variances(form), jnp.all(noise >= 0)

    silent = jnp.all(noise == 0, axis=(1, 2), keepdims=True)
    form = noise + silent * sensors * resolution[..., None] * identity_like(noise)
    spectrum = correlation_spectrum(form, stored_precision(lax.stop_gradient(inputs.noise)))
    return level, form, whiten_covariance(form, spectrum), is_covariance(form, spectrum)
