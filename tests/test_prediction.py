"""Linear functions of the posterior, draws from it, and the scikit-learn regressor."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ARDRegression
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxsbl
from bench.problems import ar1, gaussian, gaussian_kernel
from jaxsbl.regression import RVR
from tests import reference


def made_up_fit(gamma, noise, size=1, rho=0.0):
    numbers = [
        np.asarray(x, np.complex64 if np.iscomplexobj(x) else "f") for x in (gamma, noise, rho)
    ]
    return jaxsbl.Fit(*numbers, *np.zeros(2, "f"), *np.zeros(2, "i"), size, 1)


def test_predictions_and_draws_have_the_full_covariance(rng):
    dictionary, data = gaussian(rng, (2, 5, 9), True), gaussian(rng, (2, 5), True)
    gamma, rows = np.array([2.0, 0.0, 0.5]), gaussian(rng, (4, 9))
    found = jaxsbl.posterior(dictionary, data, made_up_fit(gamma, [0.1, 1.0], 3, 0.7j))
    (means, variances), draws = found.predict(rows), found.sample(jax.random.key(0), 4000)
    for index, noise in enumerate([0.1, 1.0]):
        prior = np.kron(np.diag(gamma), ar1(3, 0.7j))
        _, mean, covariance = reference.conditioned(dictionary[index], data[index], prior, noise)
        assert_allclose(means[index], rows @ mean, atol=1e-4)
        assert_allclose(variances[index], np.diag(rows @ covariance @ rows.T).real, rtol=1e-4)
        errors = np.asarray(draws[:, index]) - mean
        assert_allclose(
            errors.T @ errors.conj() / 4000, covariance, atol=0.07 * abs(covariance).max()
        )
    assert_allclose(found.predict(rows[0])[1], variances[:, 0], rtol=1e-5)
    for bad, message in (rows.T, r"\(9, 4\)"), (rows * np.nan, "finite"):
        with pytest.raises(ValueError, match=message):
            found.predict(bad)


def test_a_large_kernel_keeps_only_its_support_and_its_digits(rng):
    kernel, gamma = gaussian_kernel(np.linspace(-10, 10, 600)[:, None], 4.0), np.zeros(600)
    gamma[::50] = 10
    found = jaxsbl.posterior(kernel, gaussian(rng, 600), made_up_fit(gamma, 0.01))
    used = kernel[:, ::50].copy()
    rows, kernel[:] = kernel[::7].copy(), 0
    covariance = np.linalg.inv(used.T @ used / 0.01 + np.eye(12) / 10)
    expected = np.diag(used[::7] @ covariance @ used[::7].T)
    assert_allclose(found.predict(rows)[1], expected, rtol=2e-3)
    assert len(pickle.dumps(found)) < kernel.nbytes / 10


def test_scikit_learns_checks():
    results = check_estimator(RVR(), on_skip=None)
    # scikit-learn itself skips this one unless SciPy was imported with a special setting.
    assert {r["check_name"] for r in results if r["status"] != "passed"} <= {
        "check_array_api_input"
    }


def coverage(model, X, y):
    mean, deviation = model.predict(X, return_std=True)
    return np.mean(np.abs(y - mean) < 1.96 * deviation)


def sinc(rng, samples):
    X = rng.uniform(-10, 10, (samples, 1))
    return X, np.sinc(X[:, 0] / np.pi) + 0.1 * gaussian(rng, samples)


def test_intervals_cover(rng, figure):
    covered = [coverage(RVR(gamma=0.1).fit(*sinc(rng, 120)), *sinc(rng, 500)) for _ in range(12)]
    assert 0.92 < figure("coverage", np.mean(covered)) < 0.98


def test_diabetes_in_any_units(figure):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    covered, scores = [], []
    for train, test in KFold(5, shuffle=True, random_state=0).split(X):
        models = [model.fit(X[train], y[train]) for model in (RVR(None), ARDRegression())]
        covered.append(coverage(models[0], X[test], y[test]))
        scores.append([r2_score(y[test], model.predict(X[test])) for model in models])
    assert 0.9 < figure("coverage", np.mean(covered)) < 0.99
    assert abs(figure("R² above ARDRegression's", np.subtract(*np.mean(scores, axis=0)))) < 0.01

    scales, both = 10.0 ** np.arange(-5, 5), np.column_stack([y, 1e-9 * (y + 1e7)])
    other = RVR(None).fit((X[train] + 1e5) * scales, both[train])
    assert_allclose(other.coef_ * scales, np.outer([1, 1e-9], models[0].coef_), rtol=1e-3)
    deviations = other.predict((X + 1e5) * scales, return_std=True)[1]
    expected = models[0].predict(X, return_std=True)[1]
    assert_allclose(deviations, np.outer(expected, [1, 1e-9]), rtol=1e-4)


def test_weights_and_the_intercept_equal_dense_numpy(rng):
    X, y = sinc(rng, 120)
    weights, new = rng.uniform(0.2, 5, 120), sinc(rng, 9)[0]
    model = RVR(gamma=0.1).fit(X, y + 50, sample_weight=weights)
    basis, rows = (
        np.column_stack([rbf_kernel(x, model.relevance_vectors_, gamma=0.1), np.ones(len(x))])
        for x in (X, new)
    )
    mean, precisions = np.append(model.dual_coef_, model.intercept_), weights / weights.mean()
    # The mean is a ridge regression's, which shows the prior's precisions. The intercept's is 0.
    weighted = basis.T * precisions / model.noise_
    prior = weighted @ (y + 50 - basis @ mean) / mean
    assert abs(prior[-1]) < 1e-8
    covariance = np.linalg.inv(weighted @ basis + np.diag(prior))
    deviations = np.sqrt(model.noise_ + np.diag(rows @ covariance @ rows.T))
    assert_allclose(model.predict(new, return_std=True), (rows @ mean, deviations), rtol=1e-6)
    # At the maximum of the evidence, each γ is its weight's second moment.
    assert_allclose((prior * (mean**2 + np.diag(covariance)))[:-1], 1, atol=5e-3)

    given = RVR("precomputed").fit(rbf_kernel(X, gamma=0.1), y + 50, sample_weight=7 * weights)
    assert_allclose(given.predict(rbf_kernel(new, X, gamma=0.1)), rows @ mean, atol=0.03)


def test_a_search_over_a_pipeline(rng):
    X, y = sinc(rng, 120)
    pipeline = make_pipeline(StandardScaler(), RVR())
    search = GridSearchCV(pipeline, {"rvr__gamma": [1e-3, 3.0, 1e3]}, cv=3).fit(X, y)
    assert search.best_params_ == {"rvr__gamma": 3.0}
    assert coverage(pickle.loads(pickle.dumps(search)).best_estimator_, *sinc(rng, 500)) > 0.85
    # A power of two changes no rounding, which under so wide a kernel can choose between minima.
    large = 2.0**20 * X
    assert_allclose(RVR().fit(large, y).predict(large), RVR().fit(X, y).predict(X), atol=1e-6)


@pytest.mark.parametrize("option", [{"kernel": "gauss"}, {"gamma": -1.0}, {"prune": "yes"}])
def test_bad_parameters_are_named(rng, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        RVR(**option).fit(*sinc(rng, 9))
