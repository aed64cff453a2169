"""The evidence under a `Temporal` prior, at about the cost of a plain one.

All the snapshots together have the covariance noise ⊗ I + Φ Γ Φᴴ ⊗ B. A matrix M that whitens one
snapshot's Σ, and is then rotated to make the noise diagonal, makes Φ Γ Φᴴ diagonal too. The rows of
M Y are therefore independent, and each is a scalar process in noise, which `filtering` handles.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import (
    abs2,
    adjoint,
    compress,
    diagonal,
    eigenvectors,
    gram,
    identity_like,
    inner,
    matmul,
    safe_divide,
    safe_sqrt,
)
from jaxsbl.model import filtering
from jaxsbl.model.factors import (
    SensorFactor,
    SupportFactor,
    differentiable_factor,
    factorise,
    first_factor,
    noise_term,
)
from jaxsbl.model.filtering import Channels, Innovations, Scores
from jaxsbl.model.priors import ar1_process
from jaxsbl.model.problem import Parameters, Problem


class TemporalFactor(NamedTuple):
    """The covariance of all the snapshots, factored. It stands in for a `SensorFactor`."""

    single: SensorFactor
    """Of one snapshot's Σ."""
    rows: Array
    """M."""
    channels: Channels
    filtered: Innovations
    scores: Scores
    cost: Array
    """That of the whitened problem, but for `SensorFactor.log_det`."""

    def whitened(self, problem: Problem) -> Problem:
        """A plain problem with Σ = I whose s and q are those of the temporal one."""
        weights = jnp.sqrt(self.scores.signal_trace)[..., None]
        dictionary = problem.dictionary.mapped(weights * self.rows)
        return replace(problem, dictionary=dictionary, data=self.scores.signal / weights)

    def without_atoms(self) -> "TemporalFactor":
        return self

    def power_over_data(self, problem: Problem) -> Array:
        return self.single.power_over_data(problem)

    def noise_traces(self) -> tuple[Array, Array]:
        """s and q for the variance of each sensor."""
        s = (abs2(self.rows) * self.scores.noise_trace[..., None]).sum(axis=1)
        return s, abs2(matmul(adjoint(self.rows), self.scores.noise)).sum(axis=-1)

    def mode_weights(self) -> Array:
        """λ / (ν + λ d) for each direction and each eigenvalue λ of B, roughly."""
        spectrum, channels = filtering.rough_spectrum(self.channels), self.channels
        return spectrum / (channels.noise[..., None] + spectrum * channels.signal[..., None])

    def with_true_curvature(self, columns: Array, data: Array) -> tuple[Array, Array, Array]:
        """Rescale columns and data of `whitened` to keep s − q, and to have about the true Hessian.

        Where there is little signal, the cost curves by the mean square of the eigenvalues of B,
        which can be a hundred times their squared mean. A Newton step would overshoot by as much.
        The third result is the most by which s has grown.
        """
        weights = self.mode_weights()
        count = (self.channels.gains > 0).sum(dtype=weights.dtype)
        growth = jnp.sqrt(count * (weights**2).sum(axis=-1)) / weights.sum(axis=-1)
        growth = jnp.maximum(growth, 1)[..., None]
        # The further columns add to q what the growth has added to s.
        further = identity_like(data) * safe_sqrt(1 - 1 / growth)
        data = jnp.concatenate([data / jnp.sqrt(growth), further], axis=-1)
        return columns * jnp.sqrt(growth), compress(data), growth.max()

    def residuals(self) -> Array:
        """The innovations, which are white and in the units of `Problem.series` if the model holds."""
        return self.filtered.errors * lax.rsqrt(self.filtered.variances)


Factor = SensorFactor | SupportFactor | TemporalFactor


def channels_of(problem: Problem, parameters: Parameters, noise: Array) -> Channels:
    """The model of directions of unit variance, of which ``noise`` is the noise."""
    assert problem.gains is not None
    rho = jnp.asarray(problem.prior.report(parameters.prior))
    return Channels(1 - noise, noise, problem.gains, ar1_process(rho))


def over_time(problem: Problem, parameters: Parameters, single: SensorFactor) -> TemporalFactor:
    """From the factor of one snapshot. It has derivatives if that does."""
    rotation = eigenvectors(noise_term(problem, parameters, single.matrix))
    rows = matmul(adjoint(rotation), single.matrix)
    # These sums of squares keep the digits of a small ν, which an eigenvalue would lose.
    noise = (abs2(rows) * problem.variances(parameters.noise)[:, None]).sum(axis=-1)
    return refiltered(problem, single, rows, channels_of(problem, parameters, noise))


def refiltered(
    problem: Problem, single: SensorFactor, rows: Array, channels: Channels
) -> TemporalFactor:
    """The factor whose directions are ``rows``."""
    assert problem.series is not None
    filtered = filtering.innovations(channels, matmul(rows, problem.series))
    scores, cost = filtering.scores(channels, filtered), filtering.filter_cost(channels, filtered)
    return TemporalFactor(single, rows, channels, filtered, scores, cost)


def factor_near(problem: Problem, parameters: Parameters, near: Factor) -> Factor:
    """`factorise`, under any prior."""
    if not isinstance(near, TemporalFactor):
        return factorise(problem, parameters, near)
    single = factorise(problem, parameters, near.single)
    assert isinstance(single, SensorFactor)
    return over_time(problem, parameters, single)


def blank_factor(problem: Problem, parameters: Parameters, keeps_atoms: bool) -> Factor:
    """`first_factor`, under any prior."""
    if problem.series is None:
        return first_factor(problem, keeps_atoms)
    single, series = SensorFactor(problem.identity, jnp.zeros_like(problem.rank)), problem.series
    ones, zeros = jnp.ones_like(series.real[..., 0]), jnp.zeros_like(series.real)
    # As for a plain problem, a scan with this factor correlates the atoms with the data.
    scores = Scores(series, series, ones, ones)
    channels, filtered = channels_of(problem, parameters, ones), Innovations(series, zeros, zeros)
    return TemporalFactor(single, single.matrix, channels, filtered, scores, zeros.sum())


def moving_factor(problem: Problem, parameters: Parameters) -> SensorFactor | TemporalFactor:
    """`differentiable_factor`, under any prior."""
    single = differentiable_factor(problem, parameters)
    if problem.series is None:
        return single
    factor = over_time(problem, parameters, single)
    # Directions with equal ν, such as all those with no signal, are not rotated to follow a change.
    # What that leaves off the diagonal is 0, but has a derivative in each γ that is 0.
    mixing = noise_term(problem, parameters, factor.rows)
    mixing -= lax.stop_gradient(mixing)
    mixing -= identity_like(mixing) * diagonal(mixing)[..., None]
    slope = gram(factor.scores.signal) - gram(factor.scores.noise)
    return factor._replace(cost=factor.cost + inner(mixing, slope).sum())


def effective_share(factor: TemporalFactor) -> Array:
    """The share of the snapshots that count as independent for an atom with little signal."""
    spectrum = filtering.rough_spectrum(factor.channels)
    return safe_divide(spectrum.sum(), jnp.sum(spectrum**2))
