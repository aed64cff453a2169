"""The cost, posterior and model covariance, for every form of data and noise."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench.problems import gaussian, sparse
from jaxsbl import Blocks, Covariance, Newton
from tests import reference


def noises(rng, complex_):
    root = gaussian(rng, (8, 16), complex_)
    return {"scalar": 0.4, "variances": rng.uniform(0.1, 1, 8), "matrix": root @ root.conj().T / 30}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("form", "complex_", "snapshots", "size", "rho"),
    [("scalar", False, 1, 1, 0.0), ("variances", False, 30, 4, 0.9), ("matrix", True, 5, 2, 0.0)],
)
def test_everything_equals_dense_numpy(rng, form, complex_, snapshots, size, rho):
    dictionary, data, _ = sparse(rng, 8, 24, 3, snapshots, 10, complex_)
    data, noise, prior = data.squeeze(), noises(rng, complex_)[form], Blocks(size, rho)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=prior, solver=Newton(tol=1e-9))
    point = dictionary, data, fit.gamma, noise, size, rho
    assert fit.gamma.dtype == np.float64
    assert reference.optimality(*point) < 1e-8
    assert_allclose(fit.noise, noise, rtol=1e-12)
    assert_allclose(fit.cost, reference.cost(*point), rtol=1e-12)
    assert_allclose(jaxsbl.cost(dictionary, data, fit.gamma, noise, prior), fit.cost, rtol=1e-12)

    mean, covariance = reference.posterior(*point)
    posterior = jaxsbl.posterior(dictionary, data, fit)
    assert_allclose(posterior.mean, mean, atol=1e-12)
    assert_allclose(posterior.variance, np.diag(covariance).real, atol=1e-12)
    model = jaxsbl.model_covariance(dictionary, fit)
    assert_allclose(model.matrix, reference.model_covariance(dictionary, *point[2:]), atol=1e-12)
    assert model.snapshots == snapshots


@pytest.mark.usefixtures("x64")
def test_the_posterior_of_a_wide_dictionary_for_any_support(rng):
    dictionary, data, noise = sparse(rng, 4, 300, 2, 3, 10, True)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(2, 0.5))
    for gamma in (np.asarray(fit.gamma), rng.uniform(size=150)):
        mean, covariance = reference.posterior(dictionary, data, gamma, noise, 2, 0.5)
        posterior = jaxsbl.posterior(dictionary, data, replace(fit, gamma=gamma))
        assert_allclose(posterior.mean, mean, atol=1e-12)
        assert_allclose(posterior.variance, np.diag(covariance).real, atol=1e-12)

    # From zero, a variance grows as its γ does.
    def variances(gamma):
        return jaxsbl.posterior(dictionary, data, replace(fit, gamma=gamma)).variance

    unused = np.asarray(fit.gamma) == 0
    slopes = jax.jvp(variances, (fit.gamma,), (unused.astype(float),))[1]
    assert_allclose(slopes[unused.repeat(2)], 1)


def test_a_covariance_stands_for_its_snapshots(rng):
    dictionary, data, noise = sparse(rng, 8, 24, 3, 5, 10)
    covariance = Covariance(reference.sample_covariance(data), 5)
    fit, expected = (jaxsbl.fit(dictionary, form, noise=noise) for form in (covariance, data))
    assert_allclose(fit.gamma, expected.gamma, atol=1e-3)
    posterior = jaxsbl.posterior(dictionary, covariance, fit)
    assert posterior.mean is None
    assert_allclose(posterior.variance, jaxsbl.posterior(dictionary, data, fit).variance, rtol=1e-4)


def test_variances_keep_their_digits_at_high_snr(rng):
    dictionary, data, noise = sparse(rng, 8, 24, 3, 5, 55)
    fit = jaxsbl.fit(dictionary, data, noise=noise)
    expected = np.diag(reference.posterior(dictionary, data, fit.gamma, noise)[1])
    assert_allclose(jaxsbl.posterior(dictionary, data, fit).variance, expected, rtol=5e-3)


def test_bins_share_gamma_and_add_their_costs(rng):
    dictionary, noise = gaussian(rng, (3, 8, 24), True), np.array([0.1, 1.0, 10.0])
    data = dictionary[..., :2] @ gaussian(rng, (3, 2, 12), True)
    data += np.sqrt(noise)[:, None, None] * gaussian(rng, data.shape, True)
    fit = jaxsbl.fit(dictionary, data, noise=noise)
    bins = [(a, y, fit.gamma, level) for a, y, level in zip(dictionary, data, noise, strict=True)]
    s, q = np.sum([reference.traces(*point) for point in bins], axis=0)
    assert reference.distance(fit.gamma, s, q) < 1.1e-3
    assert_allclose(fit.cost, sum(reference.cost(*point) for point in bins), rtol=1e-5)
    means = [reference.posterior(*point)[0] for point in bins]
    assert_allclose(jaxsbl.posterior(dictionary, data, fit).mean, means, atol=1e-4)


def test_precision_follows_the_inputs(rng, x64):
    dictionary, data, noise = sparse(rng, 8, 24, 3, 5, 10)
    fit = jaxsbl.fit(dictionary.astype(np.float32), data.astype(np.float32), noise=noise)
    assert fit.gamma.dtype == fit.cost.dtype == fit.noise.dtype == jnp.float32


def test_repr_reads_well(rng):
    dictionary, data, _ = sparse(rng, 8, 24, 3, 5, 10)
    fit = jaxsbl.fit(dictionary, data, noise=0.25)
    assert repr(fit).startswith("Fit(converged after")
    assert f"{np.count_nonzero(fit.gamma)} of 24 blocks non-zero, noise=0.25" in repr(fit)
