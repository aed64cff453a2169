"""Unequal and complex blocks, `Clusters`, and continuing from an earlier fit."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat
from scipy.linalg import block_diag

import jaxsbl
from bench import problems
from bench.problems import UNEQUAL, ar1, gaussian, generator, nmse
from jaxsbl import KCSBL, PCSBL, Blocks, Clusters, Covariance, Newton, Temporal
from tests import reference
from tests.test_gradients import assert_derivative, summary

SIZES = [1, 4, 2, 3, 4, 2]


def block_prior(gamma, sizes, correlation):
    return block_diag(*(g * correlation[:n, :n] for g, n in zip(gamma, sizes, strict=True)))


def recover(cases, told=True, **options):
    """The fits of some problems, and their error in decibels."""
    fits = [jaxsbl.fit(a, y, noise=n if told else None, **options) for a, y, n, *_ in cases]
    means = [jaxsbl.posterior(a, y, fit).mean for (a, y, *_), fit in zip(cases, fits, strict=True)]
    return fits, nmse(means, [case[3] for case in cases])


def oracle(cases):
    return nmse([case[4] for case in cases], [case[3] for case in cases])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.permutations(SIZES), st.floats(0, 1), st.floats(-np.pi, np.pi), st.integers(0, 99))
def test_the_cost_of_unequal_complex_blocks_equals_dense_numpy(sizes, modulus, phase, seed):
    rng, rho = generator(seed), modulus * np.exp(1j * phase)
    dictionary, data, gamma = gaussian(rng, (7, 16), True), gaussian(rng, 7, True), rng.random(6)
    expected = reference.conditioned(dictionary, data, block_prior(gamma, sizes, ar1(4, rho)), 0.1)
    found = jaxsbl.cost(dictionary, data, gamma, 0.1, Blocks(sizes, rho))
    assert_allclose(found, expected[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("solver", "rho"), [(PCSBL(), 0.0), (KCSBL(), 0.8j)])
def test_splitting_steps_equal_dense_em_on_unequal_blocks(rng, solver, rho):
    dictionary, data, gamma = gaussian(rng, (7, 16), True), gaussian(rng, 7, True), rng.random(6)
    _, mean, spread = reference.conditioned(
        dictionary, data, block_prior(gamma, SIZES, ar1(4, rho)), 0.5
    )
    moments = np.linalg.solve(
        block_prior(np.ones(6), SIZES, ar1(4, rho)), spread + np.outer(mean, mean.conj())
    )
    expected = np.bincount(np.repeat(range(6), SIZES), np.diag(moments).real) / SIZES
    stepped = solver.step(solver.init(dictionary, data, 0.5, Blocks(SIZES, rho), gamma))
    assert_allclose(stepped.gamma, expected, rtol=1e-3)


def test_unequal_blocks_are_close_to_the_oracle_and_can_be_stored(rng, figure, tmp_path):
    cases = [problems.unequal_blocks(rng) for _ in range(10)]
    fits, error = recover(cases, prior=Blocks(UNEQUAL), prune=True)
    assert figure("dB above the oracle", error - oracle(cases)) < 1

    np.savez(tmp_path / "fit.npz", **vars(fits[0]))
    with np.load(tmp_path / "fit.npz") as file:
        loaded = jaxsbl.Fit(**file)
    assert jax.tree.structure(loaded) == jax.tree.structure(fits[0])
    dictionary, data, noise, *_ = cases[0]
    prior = np.diag(np.repeat(loaded.gamma, UNEQUAL))
    _, mean, covariance = reference.conditioned(dictionary, data, prior, noise)
    found, rows = jaxsbl.posterior(dictionary, data, loaded), gaussian(rng, (3, 300))
    assert_allclose(found.mean, mean, atol=1e-4)
    assert_allclose(found.variance, np.diag(covariance), atol=1e-6)
    assert_allclose(found.predict(rows)[1], np.diag(rows @ covariance @ rows.T), rtol=1e-3)


def test_a_phase_is_learned_only_where_there_is_one(rng):
    def learned(rho):
        signal = np.linalg.cholesky(ar1(4, rho)) @ gaussian(rng, (2, 4, 8), True)
        dictionary = gaussian(rng, (16, 32), True)
        data, noise = problems.add_noise(rng, dictionary[:, :8] @ signal.reshape(8, 8), 20)
        return jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(4, None)).rho

    for rho in 0.9 * np.exp(1j * np.array([0.5, -2.0, np.pi])):
        assert abs(learned(rho) - rho) < 0.15
    for rho in 0.0, 0.9:
        assert np.mean([np.iscomplexobj(learned(rho)) for _ in range(20)]) <= 0.05


@pytest.mark.usefixtures("optimized")
def test_clusters_find_runs_and_isolated_atoms(rng, figure):
    cases = [problems.runs(rng) for _ in range(60)]
    fits, error = recover(cases, prior=Clusters(), prune=True)
    assert figure("dB above the oracle", error - oracle(cases)) < 1.2

    # Each run is stationary in the one factor that its atoms share, up to powers of 2.
    (dictionary, data, noise, *_), gamma = cases[0], np.asarray(fits[0].gamma, float)
    s, q = reference.traces(dictionary, data, gamma, noise)
    powers = gamma * np.sum(dictionary**2, axis=0)
    mantissas = np.frexp(powers)[0]
    runs = np.cumsum(~np.isclose(mantissas, np.roll(mantissas, 1), rtol=1e-4))
    assert len(np.unique(runs[gamma > 0])) < 10
    assert np.abs(np.bincount(runs, gamma * (s - q))).sum() < 1.1e-3 * np.sum(gamma * s)

    scales = 10 ** rng.uniform(-2, 2, 300)
    options = {"noise": noise * 1e-20, "prior": Clusters(), "prune": True}
    rescaled = jaxsbl.fit(dictionary * scales, data * 1e-10, **options).gamma
    assert_allclose(rescaled * scales**2 * 1e20, gamma, rtol=1e-2)

    cases = [problems.runs(rng, 15, 1, 1) for _ in range(10)]
    loss = recover(cases, prior=Clusters(), prune=True)[1] - recover(cases, prune=True)[1]
    assert figure("dB lost on isolated atoms", loss) < 1


def test_clusters_recover_a_real_ecg(recordings, figure):
    dictionaries, data, windows = problems.ecg_problems(
        loadmat(recordings / "ecg" / "100_t0000s.mat")
    )
    basis = problems.ecg_basis()
    cases = [(a @ basis, y, 0, None) for a, y in zip(dictionaries, data, strict=True)]
    fits = [jaxsbl.fit(a, y, prior=Clusters()) for a, y, *_ in cases]
    means = [jaxsbl.posterior(a, y, f).mean for (a, y, *_), f in zip(cases, fits, strict=True)]
    error = np.linalg.norm(np.array(means) @ basis.T - windows) / np.linalg.norm(windows)
    assert figure("error", error) < 0.045


def test_clusters_find_the_noise(rng):
    cases = [problems.runs(rng, atoms=512, sensors=128) for _ in range(10)]
    fits, error = recover(cases, told=False, prior=Clusters())
    assert error - oracle(cases) < 2
    assert 0.8 < np.median([f.noise / c[2] for f, c in zip(fits, cases, strict=True)]) < 1.25
    alarms = [jaxsbl.fit(cases[0][0], y, prior=Clusters()) for y in gaussian(rng, (5, 128))]
    assert min(fit.noise for fit in alarms) > 0.5


@pytest.mark.usefixtures("x64")
def test_the_derivative_of_clusters(rng):
    dictionary, data, noise, *_ = problems.runs(rng, 2, 3, 4, 30, sensors=16, snr=30)

    def loss(dictionary, data, noise):
        fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Clusters(), solver=Newton(1e-11))
        return summary(fit.gamma, fit.cost)

    assert_derivative(rng, loss, dictionary, data, noise)


def test_a_fit_continues_while_it_describes_the_data(rng):
    dictionary, data, noise = problems.sparse(rng, 32, 80, 4, 1, 25)
    first = jaxsbl.fit(dictionary, data)
    same = jaxsbl.fit(dictionary, data, init=first)
    assert same.steps <= 1
    assert_allclose(same.noise, first.noise, rtol=1e-2)
    assert_array_equal(same.significant, first.significant)

    # The noise is still learned, whether it has changed a little, or the data is something else.
    nearby = data + 0.2 * noise**0.5 * gaussian(rng, data.shape)
    louder = data + 5 * noise**0.5 * gaussian(rng, data.shape)
    for changed in nearby, louder, data + dictionary[:, 5:6], dictionary[:, 9:10] + nearby - data:
        continued, fresh = (jaxsbl.fit(dictionary, changed, init=x) for x in (first, None))
        assert_allclose(continued.noise, fresh.noise, rtol=0.25)
        assert reference.optimality(dictionary, changed, continued.gamma, continued.noise) < 1.1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": Blocks([3, 4])}, "add up to 7.*16 atoms"),
        ({"prior": Blocks(SIZES, np.eye(3))}, r"\(4, 4\)"),
        ({"prior": Temporal([0.5, 0.5])}, "one number"),
        ({"prior": Temporal(), "data": Covariance(np.eye(7), 9)}, "Temporal.*Covariance"),
        ({"prior": Temporal(), "solver": KCSBL()}, "KCSBL.*Temporal"),
        ({"prior": Clusters(), "solver": PCSBL()}, "PCSBL.*Clusters"),
        ({"prior": Blocks(4, np.eye(4)), "solver": KCSBL()}, "KCSBL.*matrix"),
    ],
)
def test_what_is_refused(rng, options, message):
    arguments = {"dictionary": gaussian(rng, (7, 16)), "data": gaussian(rng, 7), "noise": 1.0}
    with pytest.raises(ValueError, match=message):
        jaxsbl.fit(**arguments | options)


def test_bad_sizes_and_correlations_are_named(rng):
    for sizes in [], [2, 0], [1.5, 2.5], [[1, 2]], "ab":
        with pytest.raises(ValueError, match="size"):
            Blocks(sizes)
    arguments = gaussian(rng, (7, 16), True), gaussian(rng, 7, True), np.ones(6), 0.1
    with pytest.raises(ValueError, match="modulus at most 1"):
        jaxsbl.cost(*arguments, Blocks(SIZES, 0.8 + 0.8j))
