"""The theorems, corollaries and Monte Carlo figures of Wipf and Nagarajan."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import find_peaks

import jaxsbl
from bench import problems
from bench.problems import GRID, TABLE_1_ANGLES, TABLE_1_NOISE, correlated, gaussian, line_array
from jaxsbl import Covariance, Newton
from tests import reference

TIGHT = Newton(tol=1e-7)
SUPPORT = [3, 11, 20]


def noiseless(rng, sources):
    dictionary = gaussian(rng, (8, 24), True)
    data = dictionary[:, SUPPORT] @ sources
    return dictionary, data, jaxsbl.fit(dictionary, data, noise=1e-9, solver=TIGHT)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("correlation", [0.0, 0.99, 1.0])
def test_theorem_1_the_model_decorrelates_the_sources(rng, correlation):
    sources = correlated(rng, 3, 20, correlation, True)
    dictionary, _, fit = noiseless(rng, sources)
    powers = np.zeros(24)
    powers[SUPPORT] = np.mean(np.abs(sources) ** 2, axis=1)
    assert_allclose(fit.gamma, powers, atol=1e-6)
    ideal = reference.model_covariance(dictionary, powers, 0.0)
    assert_allclose(jaxsbl.model_covariance(dictionary, fit).matrix, ideal, atol=1e-5)


@pytest.mark.usefixtures("x64")
def test_theorem_2_every_start_finds_a_covariance_that_the_model_can_build(rng):
    dictionary = gaussian(rng, (8, 24), True)
    truth = reference.model_covariance(
        dictionary, rng.exponential(size=24) * (rng.random(24) < 0.6), 0.3
    )
    for _ in range(5):
        start = 10 ** rng.uniform(-3, 3, 24) * (rng.random(24) < 0.5)
        fit = jaxsbl.fit(dictionary, Covariance(truth, 100), noise=0.3, init=start, solver=TIGHT)
        assert_allclose(jaxsbl.model_covariance(dictionary, fit).matrix, truth, atol=1e-4)


@pytest.mark.usefixtures("x64")
def test_corollary_1_orthogonal_sources_are_recovered(rng):
    sources = np.linalg.qr(gaussian(rng, (20, 3), True))[0].T * [[3], [5], [9]]
    dictionary, data, fit = noiseless(rng, sources)
    model = jaxsbl.model_covariance(dictionary, fit)
    assert_allclose(model.matrix, reference.sample_covariance(data), atol=1e-5)
    assert_allclose(
        np.asarray(jaxsbl.mvab(dictionary, model).apply(data))[SUPPORT], sources, atol=1e-6
    )


def test_corollary_2_with_endless_snapshots_rvm_is_mvab():
    truth = reference.model_covariance(
        line_array(10, TABLE_1_ANGLES.round()), problems.TABLE_1_POWERS, TABLE_1_NOISE
    )
    dictionary, data = line_array(10, GRID), Covariance(truth, 1e9)
    fit = jaxsbl.fit(dictionary, data, noise=TABLE_1_NOISE, solver=Newton(tol=1e-5))
    assert_allclose(jaxsbl.model_covariance(dictionary, fit).matrix, truth, atol=0.02)
    expected = jaxsbl.mvab(dictionary, data).power
    assert_allclose(jaxsbl.rvm_nu(dictionary, data, fit).power, expected, rtol=2e-3)


@pytest.mark.usefixtures("x64")
def test_the_gain_factors_agree_as_noise_vanishes(rng):
    dictionary, data, fit = noiseless(rng, correlated(rng, 3, 20, 0.9, True))
    nu, gamma = jaxsbl.rvm_nu(dictionary, data, fit), jaxsbl.rvm_gamma(dictionary, data, fit)
    assert_allclose(nu.gain, gamma.gain, atol=1e-7)
    assert_allclose(nu.apply(data), gamma.apply(data), atol=1e-6)


@jax.jit
@jax.vmap
def spectra(data):
    dictionary = line_array(10, GRID)
    fit = jaxsbl.fit(dictionary, data, noise=TABLE_1_NOISE)
    return jaxsbl.mvab(dictionary, data).power, jaxsbl.rvm_nu(dictionary, data, fit).power


def finds_all(power):
    peaks = find_peaks(power)[0]
    found = np.sort(GRID[peaks[np.argsort(power[peaks])[-4:]]])
    return len(found) == 4 and np.abs(found - TABLE_1_ANGLES).max() <= 3


def heights(powers):
    near = np.abs(GRID - TABLE_1_ANGLES[:, None]) <= 3
    return [np.mean(powers[:, window].max(axis=1) - powers.min(axis=1)) for window in near]


@pytest.mark.parametrize(("correlation", "rates"), [(0.0, [0.95, 0.96]), (0.995, [0.12, 0.65])])
def test_monte_carlo_figures(rng, correlation, rates, figure):
    data = np.stack([problems.table_1(rng, correlation) for _ in range(600)])
    mvab, rvm = np.asarray(spectra(data))
    measured = [np.mean([finds_all(power) for power in powers]) for powers in (mvab, rvm)]
    figure("MVAB and RVM-ν find all four", measured)
    # The reference rates come from 200 trials: allow 2.5 standard errors of the difference.
    errors = np.sqrt(np.multiply(rates, np.subtract(1, rates)) * (1 / 200 + 1 / 600))
    assert np.all(np.abs(np.subtract(measured, rates)) < 2.5 * errors), measured
    if correlation:
        assert_allclose(heights(rvm), [6.4, 14.8, 8.5, 2.6], rtol=0.08)
        assert_allclose(heights(mvab), [1.1, 2.7, 1.5, 0.7], atol=0.15)
