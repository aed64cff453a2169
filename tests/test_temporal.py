"""Correlation in time: `Temporal` against the expanded model, and the Kalman filter."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import jaxsbl
from bench.problems import ar1, gaussian, nmse, slow_sources
from jaxsbl import Newton, Temporal
from tests import reference
from tests.test_gradients import assert_derivative, summary


def expanded(dictionary, data, gamma, noise, rho):
    """The cost for each snapshot, and the posterior, of the model on kron(Φ, I)."""
    snapshots, is_seen = data.shape[1], ~np.ma.getmaskarray(data).ravel()
    cost, mean, covariance = reference.conditioned(
        np.kron(dictionary, np.eye(snapshots))[is_seen],
        np.ma.getdata(data).ravel()[is_seen],
        np.kron(np.diag(np.asarray(gamma, float)), ar1(snapshots, np.asarray(rho).item())),
        np.repeat(np.broadcast_to(noise, len(data)), snapshots)[is_seen],
    )
    return cost * len(data) / is_seen.sum(), mean.reshape(-1, snapshots), covariance


def test_a_complex_series_with_a_gap_equals_the_expanded_model(rng):
    rho = 0.9 * np.exp(0.7j)
    dictionary, data, noise, _ = slow_sources(rng, 11, 3, rho, (9, 14))
    data = np.ma.masked_array(data, np.broadcast_to(np.arange(11) == 4, data.shape))
    noise = noise * rng.uniform(0.5, 2, 9)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Temporal())
    assert abs(fit.rho - rho) < 0.3  # Three deviations, with 30 amplitudes.
    cost, mean, covariance = expanded(dictionary, data, fit.gamma, noise, fit.rho)
    assert_allclose(fit.cost, cost, atol=1e-3)
    for _ in range(10):
        gamma = np.abs(fit.gamma * (1 + 0.1 * gaussian(rng, 14)) + 1e-4 * rng.random(14))
        moved = fit.rho + 0.02 * gaussian(rng, (), True)
        assert expanded(dictionary, data, gamma, noise, moved)[0] > cost

    found, rows = jaxsbl.posterior(dictionary, data, fit), gaussian(rng, (2, 14), True)
    assert_allclose(found.mean, mean, atol=1e-4)
    assert_allclose(found.variance.ravel(), np.diag(covariance).real, rtol=2e-3, atol=1e-8)
    wide = np.kron(rows, np.eye(11))
    means, variances = found.predict(rows)
    assert_allclose(means, rows @ mean, atol=1e-3)
    assert_allclose(variances.ravel(), np.diag(wide @ covariance @ wide.conj().T).real, rtol=2e-3)
    errors = np.asarray(found.sample(jax.random.key(0), 4000) - found.mean).reshape(4000, -1)
    assert_allclose(errors.T @ errors.conj() / 4000, covariance, atol=0.08 * covariance.real.max())


def test_pruning_and_the_noise_under_temporal(rng, figure):
    dictionary, data, noise, signal = map(
        np.array,
        zip(*(slow_sources(rng, 40, 6, 0.95, (16, 40), 10) for _ in range(8)), strict=True),
    )
    fits = jax.vmap(lambda a, y: jaxsbl.fit(a, y, prior=Temporal(), prune=True))(dictionary, data)
    assert fits.converged.all()
    # A slow source may stay near 0 for the whole of so short a series.
    powers = np.mean(signal**2, axis=2)
    assert np.all(fits.gamma[powers > 0.25] > 0)
    assert figure("false atoms", np.count_nonzero(fits.gamma[powers == 0])) <= 1
    assert abs(np.median(fits.rho) - 0.95) < 0.02
    assert_allclose(fits.noise, noise, rtol=0.25)

    def mean(gamma, rho):
        (used,) = np.nonzero(gamma)
        found = expanded(dictionary[0][:, used], data[0], gamma[used], noise[0], rho)[1]
        return np.eye(40)[:, used] @ found

    learned, told = mean(fits.gamma[0], fits.rho[0]), mean(signal[0].any(axis=1), 0.95)
    assert nmse([learned], signal[:1]) - nmse([told], signal[:1]) < 0.3


@pytest.mark.usefixtures("x64")
def test_the_derivative_of_a_temporal_fit_and_its_posterior(rng):
    dictionary, data, noise, _ = slow_sources(rng, 6, 2, 0.8, (7, 9), 15)

    def loss(dictionary, data, noise):
        fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Temporal(), solver=Newton(1e-11))
        found = jaxsbl.posterior(dictionary, data, fit)
        return summary(fit.gamma, fit.rho, fit.cost, found.mean, found.variance)

    assert_derivative(rng, loss, dictionary, data, noise)


def test_the_filter_conditions_on_the_past_and_continues(rng):
    dictionaries, observations = gaussian(rng, (6, 2, 4), True), gaussian(rng, (6, 2), True)
    gamma, rho = np.array([0.5, 0.0, 2.0, 1.0]), 0.9j

    def given_the_first(steps):
        prior, matrix = np.kron(ar1(6, rho), np.diag(gamma)), block_diag(*dictionaries)[: 2 * steps]
        _, mean, spread = reference.conditioned(matrix, observations[:steps].ravel(), prior, 0.3)
        return mean.reshape(6, 4), spread.reshape(6, 4, 6, 4)

    halves = [jaxsbl.kalman_filter(dictionaries[:3], observations[:3], gamma, rho, 0.3)]
    arguments = dictionaries[3:], observations[3:]
    halves.append(jaxsbl.kalman_filter(*arguments, gamma, rho, 0.3, init=halves[0]))
    filtered = jax.tree.map(lambda *parts: np.concatenate(parts), *halves)
    for step in range(6):
        mean, covariance = given_the_first(step + 1)
        assert_allclose(filtered.mean[step], mean[step], atol=1e-5)
        assert_allclose(filtered.covariance[step], covariance[step, :, step], atol=1e-5)
    smoothed = jaxsbl.kalman_smoother(dictionaries, observations, gamma, rho, 0.3)
    assert_allclose(smoothed.mean, mean, atol=1e-5)
    assert_allclose(smoothed.lag_one[2], covariance[3, :, 2], atol=1e-5)

    # A state that has just been given a γ is not taken for known.
    silent = np.zeros_like(arguments[0]), arguments[1]
    joined = jaxsbl.kalman_filter(*silent, gamma + 1, rho, 0.3, init=halves[0])
    assert_allclose(joined.covariance[:, 1, 1], 1, rtol=1e-5)
    with pytest.raises(ValueError, match="init"):
        jaxsbl.kalman_filter(arguments[0][..., :3], arguments[1], gamma[:3], rho, 0.3, init=joined)
