"""``vmap``, and lowering for a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench.problems import sparse
from jaxsbl import EM, KCSBL, PCSBL, Blocks, Convex, MacKay, Newton, Status, doa
from jaxsbl.linalg import as_accelerator

KEY = jax.random.key(0)
SOLVERS = [Newton(), EM(), MacKay(), Convex(), PCSBL(), KCSBL(inner_steps=2)]


def batch(rng):
    trials = [sparse(rng, 6, 12, 2, 9, 10) for _ in range(6)]
    return [*map(np.array, zip(*trials, strict=True)), rng.uniform(0, 0.9, 6).astype(np.float32)]


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
def test_each_trial_is_a_direct_call_and_failures_stay_apart(rng, solver):
    def fit(dictionary, data, noise, rho):
        return jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(2, rho), solver=solver)

    arguments = batch(rng)
    arguments[3] *= not isinstance(solver, PCSBL)
    for trial, (array, value) in enumerate(zip(arguments, (np.inf, np.nan, -1, 2), strict=True), 1):
        array[trial : trial + 1].flat[0] = value
    fits = jax.vmap(fit)(*arguments)
    faults = Status.BAD_DICTIONARY, Status.BAD_DATA, Status.BAD_NOISE, Status.BAD_RHO
    assert fits.status.tolist() == [0, *faults, 0]
    assert np.isnan(fits.gamma[1:5]).all()
    for trial in (0, 5):
        assert_allclose(fits.gamma[trial], fit(*(x[trial] for x in arguments)).gamma, atol=1e-4)


def test_no_cache_can_mistake_one_solver_for_another():
    trees = [jax.tree.structure(solver) for solver in SOLVERS]
    assert [trees.count(tree) for tree in trees] == [1] * len(SOLVERS)


def beamform(dictionary, data, noise, rho):
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(2, rho))
    return [
        jaxsbl.mvab(dictionary, data, noise=noise, prior=Blocks(2)),
        jaxsbl.bartlett(dictionary, data, noise=noise),
        jaxsbl.rvm_nu(dictionary, data, fit),
        jaxsbl.rvm_gamma(dictionary, data, fit),
        jaxsbl.posterior(dictionary, data, fit),
        jaxsbl.music(dictionary, jaxsbl.model_covariance(dictionary, fit), 2),
    ]


def test_batched_beamformers(rng):
    arguments = batch(rng)
    arguments[1][2, 0, 0] = np.nan
    batched, direct = jax.vmap(beamform)(*arguments), beamform(*(x[3] for x in arguments))
    for stack, single in zip(*map(jax.tree.leaves, (batched, direct)), strict=True):
        assert_allclose(stack[3], single, atol=1e-3 * np.abs(single).max())
        assert np.isnan(stack[2]).all()


def everything(dictionary, data, noise, rho):
    results = [
        jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(2), solver=s) for s in SOLVERS
    ]
    positions = dictionary[:, :3]
    waves = doa.simulate(KEY, positions, data[0, :2])
    return [
        results,
        jaxsbl.fit(dictionary, data, prior=Blocks(2, None), prune=True),
        jaxsbl.fit(jnp.tile(dictionary, 1000), data, noise=noise * jnp.eye(6)),
        jaxsbl.fit(jnp.tile(dictionary[:, :6], (8, 8)), jnp.tile(data[:, 0], 8)),
        jaxsbl.cost(dictionary, data, results[0].gamma, noise, Blocks(2, rho)),
        jaxsbl.kalman_smoother(dictionary[None], data[None], dictionary[0] ** 2, rho, noise),
        beamform(dictionary, data, noise, rho),
        jax.grad(lambda x: beamform(x, data, noise, rho)[2].power.sum())(dictionary),
        jaxsbl.mvab(doa.steering(positions, data[0], distance=9.0), waves).apply(waves),
        doa.cramer_rao(positions, data[0, :2]),
        doa.angular_error(data[0], data[1]),
        doa.locate_wideband(jnp.tile(data, 9), 100, positions, band=(10, 40), grid=32),
    ]


def test_on_a_gpu_every_product_is_exact_and_nothing_calls_the_host(rng):
    export = jax.export.export(
        jax.jit(lambda *x: jax.tree.leaves(jax.vmap(everything)(*x))), platforms=["cuda"]
    )
    with as_accelerator():
        module = export(*batch(rng)).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", module)
    assert len(products) > 500
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"custom_call @\w*(callback|lapack)", module)
