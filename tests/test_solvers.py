"""Each rule against the papers' equations, and what every solver promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench.problems import GRID, TABLE_1_NOISE, gaussian, line_array, sparse, table_1
from jaxsbl import EM, Blocks, Convex, MacKay, Newton, Status
from tests import reference

SOLVERS = [EM(), MacKay(), Convex(), Newton()]


def name(solver):
    return type(solver).__name__


def trajectory(solver, state, steps):
    def step(state, _):
        return solver.step(state), state.gamma

    return np.asarray(jax.lax.scan(step, state, length=steps)[1])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("complex_", "size", "rho"), [(False, 1, 0.0), (True, 3, 0.8)])
def test_steps_equal_the_dense_equations(rng, complex_, size, rho):
    dictionary, data, _ = sparse(rng, 8, 24, 3, 20, 10, complex_)
    noise, gamma = rng.uniform(0.5, 2, 8), rng.uniform(0.1, 2, 24 // size)
    problem = dictionary, data, gamma, noise, size, rho
    s, q = reference.traces(*problem)
    expected = {EM(): reference.em_step(*problem), MacKay(): gamma * q / s}
    expected[Convex()] = gamma * np.sqrt(q / s)
    state = EM().init(dictionary, data, noise, Blocks(size, rho), gamma)
    for solver, value in expected.items():
        assert_allclose(solver.step(state).gamma, value, rtol=1e-10)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("solver", [EM(), Convex(), Newton(tol=1e-9)], ids=name)
def test_cost_never_rises(rng, solver):
    dictionary = line_array(10, GRID)
    for correlation in (0.0, 0.995, 1.0):
        data = table_1(rng, correlation)
        gammas = trajectory(solver, solver.init(dictionary, data, TABLE_1_NOISE), 40)
        costs = [reference.cost(dictionary, data, gamma, TABLE_1_NOISE) for gamma in gammas]
        assert np.diff(costs).max() < 1e-10
        assert costs[-1] < costs[0] - 0.01


@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_defaults_reach_a_stationary_point(rng, solver):
    dictionary = line_array(10, GRID)
    for correlation in (0.0, 0.995):
        data = table_1(rng, correlation)
        fit = jaxsbl.fit(dictionary, data, noise=TABLE_1_NOISE, solver=solver)
        point = dictionary, data, fit.gamma, TABLE_1_NOISE
        assert fit.converged
        assert fit.optimality <= solver.tol
        assert_allclose(fit.optimality, reference.optimality(*point), atol=2e-5)
        assert_allclose(fit.cost, reference.cost(*point), rtol=1e-5)


def test_running_out_of_steps_warns(rng):
    solver = MacKay(max_steps=3)
    with pytest.warns(jaxsbl.ConvergenceWarning, match="max_steps"):
        fit = jaxsbl.fit(line_array(10, GRID), table_1(rng), noise=TABLE_1_NOISE, solver=solver)
    assert (fit.status, fit.steps, fit.converged) == (Status.MAX_STEPS, 3, False)


def test_a_step_does_not_see_the_snapshots(rng):
    dictionary = gaussian(rng, (6, 12))
    few, many = (EM().init(dictionary, gaussian(rng, (6, n)), 1.0) for n in (7, 5000))
    assert [x.shape for x in jax.tree.leaves(few)] == [x.shape for x in jax.tree.leaves(many)]


def test_gamma_of_a_state_can_be_replaced(rng):
    dictionary, data, noise = sparse(rng, 6, 12, 2, 7, 10)
    gamma = rng.uniform(1, 2, 12)
    stepped = EM().step(EM().init(dictionary, data, noise).replace(gamma=gamma))
    assert_allclose(stepped.gamma, reference.em_step(dictionary, data, gamma, noise), rtol=1e-4)


def test_newton_recovers_from_any_start(rng):
    dictionary, data, noise = sparse(rng, 20, 200, 3, 30, 20)
    best = jaxsbl.fit(dictionary, data, noise=noise)
    for init in (np.zeros(200), np.ones(200), 1e6 * np.eye(200)[0], np.asarray(best.gamma)):
        fit = jaxsbl.fit(dictionary, data, noise=noise, init=init)
        assert_allclose(fit.cost, best.cost, atol=1e-3)
    assert fit.steps == 0


def test_a_support_larger_than_the_working_set(rng):
    dictionary, data = gaussian(rng, (30, 400)), gaussian(rng, (30, 500))
    fit = jaxsbl.fit(dictionary, data, noise=0.01)
    assert np.count_nonzero(fit.gamma) > 2 * 90
    assert reference.optimality(dictionary, data, fit.gamma, 0.01) < 1.1e-3


@pytest.mark.parametrize(("size", "complex_"), [(1, False), (3, True)])
def test_a_dictionary_larger_than_the_pool(rng, size, complex_):
    dictionary, data, noise = sparse(rng, 24, 12_000, 3, 40, 15, complex_)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(size))
    assert reference.optimality(dictionary, data, fit.gamma, noise, size) < 1.1e-3
    assert np.count_nonzero(fit.gamma) < 300


@pytest.mark.usefixtures("optimized")
def test_noiseless_recovery_keeps_up_with_em(rng, figure):
    trials, support = 200, np.arange(100) < 14
    dictionaries = gaussian(rng, (trials, 40, 100))

    @jax.jit
    def rate(solver, dictionaries, data):
        fits = jax.vmap(lambda a, y: jaxsbl.fit(a, y, noise=0.0, solver=solver))(dictionaries, data)
        gamma = fits.gamma
        return jnp.mean(gamma[:, support].min(axis=1) > gamma[:, ~support].max(axis=1))

    for amplitudes in (gaussian(rng, (trials, 14)), rng.choice([-1.0, 1.0], (trials, 14))):
        data = np.einsum("tsa,ta->ts", dictionaries[..., support], amplitudes)
        em = figure("EM", rate(EM(max_steps=100), dictionaries, data))
        assert em > 0.5
        assert figure("Newton", rate(Newton(), dictionaries, data)) >= em - 0.05


@pytest.mark.parametrize("options", [{"tol": -1.0}, {"max_steps": -1}, {"max_steps": 2.5}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Newton(**options)
