"""Many sensors: tall dictionaries, and kernel dictionaries with a small support."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench import baselines
from bench.problems import add_noise, ar1, gaussian, gaussian_kernel, sparse
from jaxsbl import Blocks, MacKay, Status
from tests import reference

SAMPLES = 150


def sinc(rng, width=3.0, snr=15):
    points = rng.uniform(-10, 10, (SAMPLES, 1))
    return gaussian_kernel(points, width), *add_noise(rng, np.sinc(points[:, 0] / np.pi), snr)


def assert_posterior(dictionary, data, fit, noise, size=1, rho=0.0):
    found = jaxsbl.posterior(dictionary, data, fit)
    mean, covariance = reference.posterior(dictionary, data, fit.gamma, noise, size, rho)
    assert_allclose(found.mean, mean, atol=1e-3 * np.abs(mean).max())
    assert_allclose(found.variance, np.diag(covariance).real, rtol=1e-3)


def test_a_tall_dictionary_has_the_evidence_of_all_its_rows(rng):
    dictionary, data, level = sparse(rng, 60, 12, 4, 3, 15, True)
    mixing = gaussian(rng, (60, 200), True)
    noise = level * mixing @ reference.adjoint(mixing) / 200
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(3, 0.5))
    point = dictionary, data, fit.gamma, noise, 3, 0.5
    assert reference.optimality(*point) < 1.1e-3
    assert_allclose(fit.cost, reference.cost(*point), atol=3e-4)
    assert_posterior(dictionary, data, fit, noise, 3, 0.5)


@pytest.mark.parametrize("targets", [1, 40])
def test_rows_whose_square_would_not_fit_in_memory(rng, targets):
    dictionary, data, noise = sparse(rng, 200_000, 10, 4, targets, 10)
    fit = jaxsbl.fit(dictionary, data)
    assert_allclose(fit.noise, noise, rtol=0.02)
    least_squares = np.linalg.lstsq(dictionary, data)[0]
    assert_allclose(jaxsbl.posterior(dictionary, data, fit).mean, least_squares, atol=0.02)


def test_an_estimate_that_the_precision_would_inflate_says_so(rng):
    dictionary, data, noise = sparse(rng, 200_000, 10, 4, 1, 30)
    assert jax.jit(jaxsbl.fit)(dictionary, data).status == Status.NEEDS_64_BITS
    assert_allclose(jaxsbl.fit(dictionary, data).noise, noise, rtol=0.02)


def test_kernel_regression_is_stationary_and_finds_the_noise(rng, figure):
    ratios, excess = [], []
    for width in (1.0, 3.0) * 5:
        kernel, data, noise = sinc(rng, width)
        fit = jaxsbl.fit(kernel, data)
        cost = reference.cost(kernel, data, fit.gamma, fit.noise)
        assert_allclose(fit.cost, cost, atol=0.01)
        assert reference.optimality(kernel, data, fit.gamma, fit.noise) < 1.1e-3
        assert_posterior(kernel, data, fit, fit.noise)
        dense = baselines.mackay(kernel, data, fit.noise)
        excess.append(cost - reference.cost(kernel, data, dense, fit.noise))
        ratios.append(fit.noise / noise)
    assert 0.9 < figure("median noise over the truth", np.median(ratios)) < 1.1
    assert figure("mean cost above MacKay's from a dense start", np.mean(excess)) < 0.3


def test_a_kernel_in_other_forms(rng):
    kernel, data, _ = sinc(rng)

    def predict(kernel, data):
        return kernel @ np.float64(jaxsbl.posterior(kernel, data, jaxsbl.fit(kernel, data)).mean)

    expected, order = predict(kernel, data), rng.permutation(SAMPLES)
    spread = kernel * 10 ** rng.uniform(-2, 2, SAMPLES)
    redundant = np.hstack([0 * kernel[:, :2], kernel[:, 4:6], kernel[:, 4:]])
    assert_allclose(predict(1e-5 * kernel, 1e-13 * data) * 1e13, expected, atol=0.01)
    assert_allclose(predict(kernel[order][:, order], data[order]), expected[order], atol=0.01)
    assert_allclose(predict(spread, data), expected, atol=0.01)
    assert_allclose(predict(redundant, data), expected, atol=0.01)
    assert not predict(kernel, 0 * data).any()
    with pytest.raises(ValueError, match="dictionary must be finite"):
        predict(kernel + np.nan, data)


def test_the_posterior_follows_atoms_that_are_not_in_use(rng):
    kernel, data, _ = sinc(rng)
    fit = jaxsbl.fit(kernel, data)

    def mean(gamma):
        return jaxsbl.posterior(kernel, data, replace(fit, gamma=gamma)).mean

    ends = [
        reference.posterior(kernel, data, np.float64(fit.gamma) + step, fit.noise)[0]
        for step in (1e-8, -1e-8)
    ]
    expected = (ends[0] - ends[1]) / 2e-8
    slopes = jax.jit(lambda gamma: jax.jvp(mean, (gamma,), (1 + 0 * gamma,))[1])(fit.gamma)
    assert_allclose(slopes, expected, atol=1e-2 * np.abs(expected).max())


def test_a_support_that_outgrows_every_size(rng):
    dictionary, data, noise = sparse(rng, SAMPLES, SAMPLES, 60, 1, 30)
    fit = jaxsbl.fit(dictionary, data[:, 0])
    assert np.count_nonzero(fit.gamma) > 48
    assert 0.7 < fit.noise / noise < 1.4
    assert reference.optimality(dictionary, data, fit.gamma, fit.noise) < 1.1e-3
    assert_posterior(dictionary, data[:, 0], fit, fit.noise)


def test_rounding_that_hides_the_optimum_is_reported_soon(rng):
    # So wide a kernel bends only by large weights that cancel.
    points = rng.uniform(0, 1, (SAMPLES, 5))
    data = add_noise(rng, np.sin(3 * points).prod(axis=1) + 4 * points[:, 0] ** 2, 30)[0]
    kernel = gaussian_kernel(points, 3.0)
    fit = jax.jit(jaxsbl.fit)(kernel, data)
    assert fit.status == Status.NEEDS_64_BITS
    assert fit.steps < 50
    fit = jaxsbl.fit(kernel, data)
    assert reference.optimality(kernel, data, fit.gamma, fit.noise) < 1.1e-3


def test_pruning_starts_and_faults_in_a_batch(rng):
    kernel = gaussian_kernel(np.linspace(-1, 1, 48)[:, None], 0.2)
    data, noise = add_noise(rng, kernel[:, 10] - kernel[:, 30], 25)

    def pruned(data, init):
        return jaxsbl.fit(kernel, data, noise=noise, init=init, prune=True)

    batch = np.stack([data, data, 0 * data, np.nan * data])
    fits = jax.jit(jax.vmap(pruned))(batch, np.outer([0, 1, 0, 0], np.ones(48)))
    assert fits.status.tolist() == [Status.CONVERGED] * 3 + [Status.BAD_DATA]
    assert [np.flatnonzero(gamma).tolist() for gamma in fits.gamma[:3]] == [[10, 30], [10, 30], []]


@pytest.mark.parametrize("step", [1, 15])
def test_the_noise_does_not_depend_on_the_solver(rng, step):
    kernel, data, _ = sinc(rng)
    kernel = kernel[:, ::step]
    slow = jaxsbl.fit(kernel, data, solver=MacKay())
    assert_allclose(slow.noise, jaxsbl.fit(kernel, data).noise, rtol=1e-3)
    assert slow.gamma.all()


@pytest.mark.parametrize(("used", "snr"), [(60, 10), (60, 45), (3, 0)])
def test_a_tall_dictionary_needs_no_sparsity_to_find_the_noise(rng, used, snr, figure):
    ratios = []
    for _ in range(10):
        dictionary = gaussian(rng, (SAMPLES, 60))
        data = add_noise(rng, dictionary[:, :used] @ gaussian(rng, used), snr)[0]
        redundant = np.hstack([dictionary, 0 * dictionary[:, :1], dictionary[:, :3]])
        unbiased = np.linalg.lstsq(dictionary, data)[1][0] / (SAMPLES - 60)
        for atoms in dictionary * 10 ** rng.uniform(-2, 2, 60), redundant:
            fit = jaxsbl.fit(atoms, data)
            assert reference.optimality(atoms, data, fit.gamma, fit.noise) < 1.1e-3
            ratios.append(fit.noise / unbiased)
    assert_allclose(figure("median over least squares", np.median(ratios)), 1, atol=0.08)


def test_pruning_pure_noise_on_a_tall_dictionary(rng, figure):
    dictionary = gaussian(rng, (96, 30))
    fits = jax.vmap(lambda data: jaxsbl.fit(dictionary, data, prune=True))(
        gaussian(rng, (1000, 96))
    )
    assert_allclose(fits.noise.mean(), 1, atol=0.02)
    assert figure("false alarms", fits.gamma.any(axis=1).mean()) < 0.025


def test_the_posterior_mean_of_coherent_atoms_keeps_its_digits(rng):
    kernel, data, _ = sinc(rng)
    gamma = rng.random(SAMPLES) * (np.arange(SAMPLES) < 48)
    fit = replace(jaxsbl.fit(kernel, data), gamma=gamma, noise=np.float32(1e-4))
    data = kernel @ (gamma**0.5 * gaussian(rng, SAMPLES)) + 0.01 * gaussian(rng, SAMPLES)
    expected = kernel @ reference.posterior(kernel, data, gamma, 1e-4)[0].ravel()
    found = kernel @ np.float64(jaxsbl.posterior(kernel, data, fit).mean)
    assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


def test_correlated_blocks_in_coloured_noise_on_a_small_support(rng):
    dictionary, data, level = sparse(rng, 48, 60, 2, 3, 25, True)
    noise = 2 * level * ar1(48, 0.3)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(2, 0.7))
    point = dictionary, data, fit.gamma, noise, 2, 0.7
    assert np.count_nonzero(fit.gamma) <= 7
    assert reference.optimality(*point) < 1.1e-3
    assert_allclose(fit.cost, reference.cost(*point), rtol=1e-4)
    assert_posterior(dictionary, data, fit, noise, 2, 0.7)
