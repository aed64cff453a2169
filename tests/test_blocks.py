"""PC-SBL, KC-SBL and its smoother against dense Gaussian algebra; learning ρ; pruning."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat
from scipy.linalg import block_diag
from scipy.optimize import minimize_scalar

import jaxsbl
from bench.problems import GRID, ar1, ecg_problems, gaussian, line_array, slides, sparse
from jaxsbl import EM, KCSBL, PCSBL, Blocks, Newton
from tests import reference
from tests.reference import adjoint
from tests.test_solvers import trajectory


def condition(prior, dictionary, noise):
    """The gain and covariance of x given dictionary @ x + noise."""
    gain = adjoint(
        np.linalg.solve(dictionary @ prior @ adjoint(dictionary) + noise, dictionary @ prior)
    )
    return gain, prior - gain @ dictionary @ prior


def nested_em(dictionary, data, gamma, noise, rho, shares, inner_steps):
    """One outer step with every matrix in full: γ, and each block's last second moments."""
    size, eye = len(shares), np.eye(len(dictionary))
    split = block_diag(*(dictionary[:, m::size] for m in range(size)))
    noises = np.kron(np.diag(shares), noise * eye)
    prior = split @ np.kron(ar1(size, rho), np.diag(gamma)) @ adjoint(split) + noises
    gain, spread = condition(prior, np.tile(eye, size), 0)
    hidden = spread + reference.sample_covariance(gain @ data)
    for _ in range(inner_steps):
        gain, spread = condition(np.kron(ar1(size, rho), np.diag(gamma)), split, noises)
        moments = (spread + gain @ hidden @ adjoint(gain)).reshape(size, -1, size, len(gamma))
        moments = np.einsum("ibjb->bij", moments).real
        gamma = np.einsum("ij,bji->b", np.linalg.inv(ar1(size, rho)), moments) / size
    return gamma, moments


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("complex_", "sensors", "snapshots"), [(False, 10, 1), (True, 4, 7)])
def test_steps_equal_dense_em(rng, complex_, sensors, snapshots):
    dictionary, data, noise = sparse(rng, sensors, 24, 5, snapshots, 15, complex_)
    gamma, shares = rng.uniform(0.1, 2, 6), rng.dirichlet(np.ones(4))
    for solver, rho in (PCSBL(shares=shares), 0.0), (KCSBL(shares=shares), 0.9):
        stepped = solver.step(solver.init(dictionary, data, noise, Blocks(4, rho), gamma))
        expected = reference.em_step(dictionary, data, gamma, noise, 4, rho)
        assert_allclose(stepped.gamma, expected, rtol=1e-9)

    solver = KCSBL(shares=shares, inner_steps=5)
    stepped = solver.step(solver.init(dictionary, data, noise, Blocks(4, 0.9), gamma))
    expected, _ = nested_em(dictionary, data, gamma, noise, 0.9, shares, 5)
    assert_allclose(stepped.gamma, expected, rtol=1e-9)


@pytest.mark.usefixtures("x64")
def test_the_m_step_maximises_over_rho(rng):
    dictionary, data, noise = sparse(rng, 10, 24, 5, 3, 15)
    start, solver = rng.uniform(0.1, 2, 6), KCSBL(max_steps=1, inner_steps=3)
    with pytest.warns(jaxsbl.ConvergenceWarning):
        fit = jaxsbl.fit(
            dictionary, data, noise=noise, prior=Blocks(4, None), solver=solver, init=start
        )
    gamma, moments = nested_em(dictionary, data, start, noise, 0.5, np.full(4, 0.25), 3)
    pooled = np.mean(moments / gamma[:, None, None], axis=0)

    def expected_cost(rho):
        return np.linalg.slogdet(ar1(4, rho))[1] + np.trace(np.linalg.solve(ar1(4, rho), pooled))

    best = minimize_scalar(expected_cost, bounds=(0, 0.99), options={"xatol": 1e-10})
    assert_allclose(fit.rho, best.x, atol=1e-7)
    assert_allclose(fit.gamma, gamma, rtol=1e-9)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("rho", [0.0, 0.9, 1.0])
def test_the_smoother_equals_direct_conditioning(rng, rho):
    dictionaries, observations = gaussian(rng, (5, 3, 4), True), gaussian(rng, (5, 3, 2), True)
    gamma, noise = np.array([0.5, 0.0, 2.0, 1.0]), rng.uniform(0.1, 1, 5)
    prior = np.kron(ar1(5, rho), np.diag(gamma))
    gain, spread = condition(prior, block_diag(*dictionaries), np.diag(np.repeat(noise, 3)))
    spread, steps = spread.reshape(5, 4, 5, 4), np.arange(5)
    smoothed = jaxsbl.kalman_smoother(dictionaries, observations, gamma, rho, noise)
    assert_allclose(smoothed.mean.reshape(20, 2), gain @ observations.reshape(15, 2), atol=1e-11)
    assert_allclose(smoothed.covariance, spread[steps, :, steps], atol=1e-11)
    assert_allclose(smoothed.lag_one, spread[steps[1:], :, steps[:-1]], atol=1e-11)


@pytest.mark.parametrize("rho", [0.9, 0.999, 1.0])
def test_nested_em_lowers_the_cost_in_fewer_steps_in_single_precision(rng, rho):
    dictionary, data, noise, _ = slides(rng, rho=min(rho, 0.9999))

    def costs(solver):
        gammas = trajectory(solver, solver.init(dictionary, data, noise, Blocks(8, rho)), 30)
        return np.array(
            [reference.cost(dictionary, data, gamma, noise, 8, rho) for gamma in gammas]
        )

    plain, single, nested = map(costs, (EM(), KCSBL(), KCSBL(inner_steps=5)))
    assert_allclose(single, plain, atol=0.02)
    assert np.diff(single).max() < 0
    assert np.diff(nested).max() < 0
    assert nested[15] < single[20]


@pytest.mark.parametrize(
    ("solver", "rho"), [(PCSBL(), 0.0), (KCSBL(inner_steps=2), None), (EM(), None)]
)
def test_defaults_converge_to_newtons_answer(rng, solver, rho):
    dictionary, data, noise, _ = slides(rng)
    options = {"noise": noise, "prior": Blocks(8, rho)}
    fit, best = (jaxsbl.fit(dictionary, data, solver=s, **options) for s in (solver, Newton()))
    assert reference.optimality(dictionary, data, fit.gamma, noise, 8, fit.rho) < 0.0101
    assert_allclose(fit.rho, best.rho, atol=0.02)
    assert_allclose(fit.cost, best.cost, atol=0.5)


def test_what_the_splitting_solvers_refuse(rng):
    dictionary, data, noise = sparse(rng, 4, 24, 5, 1, 15)
    for rho in (0.5, None):
        with pytest.raises(ValueError, match="KCSBL"):
            jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(4, rho), solver=PCSBL())
    for shares in ([0.5, 0.5], [0.5] * 4, [1.0, 0.5, 0.0, -0.5]):
        with pytest.raises(ValueError, match="shares"):
            PCSBL(shares=shares).init(dictionary, data, noise, Blocks(4))
    with pytest.raises(ValueError, match=r"10,000 blocks.*Newton"):
        jaxsbl.fit(np.ones((4, 20_000)), data, noise=noise, prior=Blocks(2), solver=KCSBL())
    with pytest.raises(ValueError, match="inner_steps"):
        KCSBL(inner_steps=0)
    with pytest.raises(ValueError, match="rho"):
        jaxsbl.kalman_smoother(np.ones((2, 1, 1)), np.ones((2, 1)), [1.0], 1.5, 1.0)


def recover(dictionary, data, noise, size, prune):
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(size, None), prune=prune)
    return fit, jaxsbl.posterior(dictionary, data, fit).mean


recover_each = jax.jit(jax.vmap(recover, (0, 0, 0, None, None)), static_argnums=(3, 4))


@pytest.mark.parametrize(("told", "margin"), [(True, 0.3), (False, 0.4)])
def test_pruned_recovery_is_close_to_the_oracle(rng, told, margin, figure):
    trials = [slides(rng) for _ in range(50)]
    dictionary, data, noise, signal = map(np.array, zip(*trials, strict=True))
    fits, means = recover_each(dictionary, data, noise if told else None, 8, True)
    oracle = [
        reference.posterior(a, y, x.reshape(32, 8).any(axis=1), level, 8, 0.9)[0]
        for a, y, level, x in trials
    ]

    def nmse(estimates):
        return 10 * np.log10(np.mean(np.sum((estimates - signal) ** 2, 1) / np.sum(signal**2, 1)))

    assert fits.converged.all()
    assert figure("dB above the oracle", nmse(means) - nmse(np.array(oracle))) < margin
    assert abs(figure("median ρ", np.median(fits.rho)) - 0.9) < 0.03


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(("size", "snapshots"), [(1, 1), (1, 100), (8, 1)])
def test_pruning_keeps_nothing_of_pure_noise(rng, size, snapshots, figure):
    dictionary = line_array(10, GRID) if size == 1 else gaussian(rng, (40, 256))
    data = gaussian(rng, (400, len(dictionary), snapshots), size == 1)
    prior = Blocks(size, None)
    fits = jax.vmap(lambda y: jaxsbl.fit(dictionary, y, noise=1.0, prior=prior, prune=True))(data)
    assert fits.converged.all()
    assert figure("trials that keep a block", np.mean(fits.gamma.any(axis=1))) <= 0.035


def test_a_real_ecg_beats_bsbl_bo(recordings, figure):
    dictionaries, data, windows = ecg_problems(loadmat(recordings / "ecg" / "100_t0000s.mat"))
    fits, means = recover_each(dictionaries, data, np.zeros(12), 16, False)
    assert fits.converged.all()
    assert figure("error", np.linalg.norm(means - windows) / np.linalg.norm(windows)) < 0.058
    estimated = recover_each(dictionaries, data, None, 16, False)[1]
    errors = [np.linalg.norm(x - windows) / np.linalg.norm(windows) for x in (means, estimated)]
    assert figure("more with the noise unknown", errors[1] - errors[0]) < 0.003


def test_the_correlation_has_a_second_derivative_at_zero():
    """A derivative of a fit needs it where ρ is learned as 0."""
    curvature = jax.jacfwd(jax.jacfwd(Blocks(3, None).correlation))(0.0)
    assert_allclose(curvature, [[0, 0, 2], [0, 0, 0], [2, 0, 0]])
