"""Scalar Kalman filters along the snapshots, one for each direction of sensor space.

A direction holds y_t = g_t √d x_t + √ν n_t, where x is an AR(1) process and n is white, both of
unit variance, and d + ν = 1. With B the correlation matrix of x and G the diagonal matrix of the
gains g, its covariance is R = d G B G + ν I. Every function here is linear in the snapshots.
Arrays have the shape (bins, directions, snapshots), and ν has no axis of snapshots.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg import abs2
from jaxsbl.model.priors import Process


class Channels(NamedTuple):
    """The model of every direction."""

    signal: Array
    """d."""
    noise: Array
    """ν."""
    gains: Array
    process: Process


class Innovations(NamedTuple):
    """What the earlier snapshots do not predict of each one."""

    errors: Array
    variances: Array
    information: Array
    """h, where the earlier snapshots leave x_t the variance 1 / (1 + d h)."""


def _along_time(step: Callable, first: Any, arrays: Any, reverse: bool = False) -> Any:
    """``lax.scan`` along the last axes."""
    arrays = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), arrays)
    outputs = lax.scan(step, first, arrays, reverse=reverse)[1]
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), outputs)


def innovations(channels: Channels, series: Array, reverse: bool = False) -> Innovations:
    """Filter the series, or with ``reverse`` predict each snapshot from the later ones."""
    signal, noise, gains, (rho, driving) = channels
    rho = rho.conj() if reverse else rho

    def step(state: tuple[Array, Array], snapshot: tuple[Array, Array]) -> tuple[tuple, Any]:
        (mean, information), (observed, gain) = state, snapshot
        uncertain = signal / (1 + signal * information)
        error, variance = observed - gain * mean, noise + gain**2 * uncertain
        updated = information + gain**2 / noise
        following = abs2(rho) * updated / (1 + driving * signal * updated)
        mean = rho * (mean + gain * uncertain / variance * error)
        return (mean, following), Innovations(error, variance, information)

    first = jnp.zeros(noise.shape, series.dtype), jnp.zeros_like(noise)
    return _along_time(step, first, (series, gains), reverse)


def mean_over_time(channels: Channels, values: Array) -> Array:
    """The mean over the snapshots that were measured."""
    is_measured = channels.gains > 0
    return (values * is_measured).sum(axis=-1) / is_measured.sum(dtype=values.dtype)


def whitened(channels: Channels, filtered: Innovations) -> Array:
    """The innovations over their deviations, and 0 for a snapshot that is missing."""
    return filtered.errors * lax.rsqrt(filtered.variances) * (channels.gains > 0)


def costs(channels: Channels, filtered: Innovations) -> Array:
    """log|R| + yᴴ R⁻¹ y for each snapshot, of a series divided by the root of their number."""
    log_det = mean_over_time(channels, jnp.log(filtered.variances))
    return log_det + jnp.sum(abs2(filtered.errors) / filtered.variances, axis=-1)


class Scores(NamedTuple):
    """The derivatives of the cost need R⁻¹ y and two traces. L is the Cholesky factor of B."""

    noise: Array
    """R⁻¹ y."""
    signal: Array
    """Lᴴ G R⁻¹ y."""
    noise_trace: Array
    """tr R⁻¹, for each snapshot."""
    signal_trace: Array
    """tr(R⁻¹ G B G), for each snapshot."""


def scores(channels: Channels, filtered: Innovations) -> Scores:
    """The backward pass of a disturbance smoother."""
    signal, noise, gains, process = channels

    def step(state: tuple[Array, Array], snapshot: tuple[Innovations, Array]) -> tuple[tuple, Any]:
        # The later snapshots' pull on the next state, and the variance of that pull.
        (pull, spread), ((error, variance, information), gain) = state, snapshot
        weight = gain * signal / (1 + signal * information) / variance
        pull, spread = process.rho.conj() * pull, abs2(process.rho) * spread
        solved, inverse = error / variance - weight * pull, 1 / variance + weight**2 * spread
        state = gain * solved + pull, gain**2 / variance + (noise / variance) ** 2 * spread
        return state, (solved, inverse, *state)

    first = jnp.zeros(noise.shape, filtered.errors.dtype), jnp.zeros_like(noise)
    solved, inverse, pull, spread = _along_time(step, first, (filtered, gains), reverse=True)
    deviations, count = process.deviations(len(gains)), (gains > 0).sum(dtype=noise.dtype)
    signal_trace = (deviations**2 * spread).sum(axis=-1) / count
    return Scores(solved, deviations * pull, mean_over_time(channels, inverse), signal_trace)


def coloured(process: Process, white: Array) -> Array:
    """L times each series, which turns white noise into the process."""

    def step(earlier: Array, driving: Array) -> tuple[Array, Array]:
        return (value := process.rho * earlier + driving), value

    driving = white * process.deviations(white.shape[-1])
    return _along_time(step, jnp.zeros_like(driving[..., 0]), driving)


def added_variance(channels: Channels) -> Array:
    """The posterior variance of x_t, less the ν that snapshot t alone would leave, over d.

    It is negative but at a snapshot that is missing or weighted down.
    """
    signal, noise = channels.signal[..., None], channels.noise[..., None]
    silence = jnp.zeros((*signal.shape[:-1], len(channels.gains)), channels.process.rho.dtype)
    others = sum(innovations(channels, silence, reverse).information for reverse in (False, True))
    variance = 1 / (1 + signal * (others + channels.gains**2 / noise))
    return -variance * (noise * others + channels.gains**2 - 1)


def rough_spectrum(channels: Channels) -> Array:
    """About the eigenvalues of B, and then zeros: the means of its spectrum over equal bands."""
    modulus, count = jnp.abs(channels.process.rho), (channels.gains > 0).sum()
    edges = np.arange(len(channels.gains) + 1, dtype=modulus.dtype)
    halves = np.pi / 2 * jnp.minimum(edges / count.astype(modulus.dtype), 1)
    above = jnp.arctan2((1 - modulus) * jnp.cos(halves), (1 + modulus) * jnp.sin(halves))
    return jnp.maximum(-2 / np.pi * count * jnp.diff(above), 0)
