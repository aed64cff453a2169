"""The solver, the prior and the noise model that the docs write in a user's own file."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench.problems import gaussian, sparse
from jaxsbl import Blocks, Newton
from tests import reference
from tests.test_gradients import assert_derivative, summary

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"
CLASSES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[:3]
KINDS = np.arange(14) % 2
DEVIATIONS = np.where(KINDS, 1.0, 0.2)


@pytest.fixture(scope="module")
def own():
    names = {"__name__": __name__}
    exec("".join(CLASSES), names)
    return names


def correlated_block(rng, snapshots=300):
    """The first of ten blocks of three, with correlations of 0.6, in two kinds of noise."""
    dictionary = gaussian(rng, (14, 30))
    amplitudes = 0.6**0.5 * gaussian(rng, (1, snapshots)) + 0.4**0.5 * gaussian(rng, (3, snapshots))
    noise = DEVIATIONS[:, None] * gaussian(rng, (14, snapshots))
    return dictionary, dictionary[:, :3] @ amplitudes + noise


def test_each_is_short():
    assert max(len(source.splitlines()) for source in CLASSES) < 30


def test_a_solver(rng, own):
    dictionary, data, noise = sparse(rng, 14, 30, 3, 40, 15)

    def pruned(data, solver):
        return jaxsbl.fit(dictionary, data, noise=noise, solver=solver, prune=True).gamma

    expected = jax.value_and_grad(lambda data: pruned(data, Newton()).sum())(data)
    each = jax.vmap(jax.value_and_grad(lambda data: pruned(data, own["Greedy"]()).sum()))
    values, gradients = each(np.stack([data, -data]))
    assert_allclose(values, expected[0], rtol=2e-3)
    assert_allclose(gradients, [expected[1], -expected[1]], atol=5e-3 * abs(expected[1]).max())
    fit = jaxsbl.fit(dictionary, data, solver=own["Greedy"]())
    assert reference.optimality(dictionary, data, fit.gamma, fit.noise) < 1.1e-3


def test_a_prior_and_a_noise_model(rng, own):
    options = {"noise": own["NoiseOfEachKind"](np.eye(2)[KINDS]), "prior": own["Equicorrelated"](3)}
    dictionary, data = correlated_block(rng)
    fit = jaxsbl.fit(dictionary, data, prune=True, **options)
    assert np.flatnonzero(fit.gamma).tolist() == [0]
    assert_allclose(fit.noise, DEVIATIONS**2, rtol=0.12)
    assert_allclose(fit.rho, 0.6 + 0.4 * np.eye(3), atol=0.08)

    prior = np.kron(np.diag(fit.gamma), fit.rho)
    filters = np.linalg.solve(dictionary @ prior @ dictionary.T + np.diag(fit.noise), dictionary).T
    found = jaxsbl.posterior(dictionary, data, fit)
    assert_allclose(found.mean, prior @ filters @ data, atol=1e-3)
    assert_allclose(
        found.variance, np.diag(prior - prior @ filters @ dictionary @ prior), atol=1e-5
    )

    each = jax.vmap(lambda data: jaxsbl.fit(dictionary, data, prune=True, **options))
    fits = each(np.stack([data, 1e-6 * data]))
    assert_allclose(fits.gamma, np.outer([1, 1e-12], fit.gamma), rtol=5e-3)


@pytest.mark.usefixtures("x64")
def test_their_derivatives(rng, own):
    options = {"noise": own["NoiseOfEachKind"](np.eye(2)[KINDS]), "prior": own["Equicorrelated"](3)}

    def loss(dictionary, data):
        fit = jaxsbl.fit(dictionary, data, solver=Newton(1e-11), prune=True, **options)
        return summary(fit.gamma, fit.noise, fit.rho, fit.cost)

    assert_derivative(rng, loss, *correlated_block(rng, 12))


def test_a_known_correlation(rng):
    dictionary, data, noise = sparse(rng, 14, 30, 3, 40, 15, True)
    root = gaussian(rng, (3, 3), True)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(3, root @ root.conj().T))
    mixed = dictionary @ np.kron(np.eye(10), root)
    assert reference.optimality(mixed, data, fit.gamma, noise, 3) < 1.1e-3
    expected = np.kron(np.eye(10), root) @ reference.posterior(mixed, data, fit.gamma, noise, 3)[0]
    assert_allclose(jaxsbl.posterior(dictionary, data, fit).mean, expected, atol=1e-3)
    with pytest.raises(ValueError, match="positive semidefinite"):
        jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(3, np.ones((3, 3)) - np.eye(3) + 0j))
