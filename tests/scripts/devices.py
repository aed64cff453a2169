"""Trials across a mesh of four devices, and one dictionary split across it by atoms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsbl
from bench.problems import sparse
from tests import reference
from tests.scripts.hosts import trial


def check_trials():
    key, mesh = jax.random.key(0), jax.make_mesh((2, 2), ("rows", "columns"))
    shared = jaxsbl.monte_carlo(trial, key, 21, batch_size=6, mesh=mesh, progress=False)
    np.testing.assert_allclose(
        shared, jaxsbl.monte_carlo(trial, key, 21, progress=False), atol=1e-3
    )


def check_set_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2)
    offset = jnp.arange(8.0)

    def shifted(key, scale):
        return scale.sum() * jax.random.normal(key) + offset.sum()

    expected = jaxsbl.monte_carlo(lambda key: 6 * jax.random.normal(key) + 28, 0, 9, progress=False)
    other = jax.make_mesh((2,), ("other",))
    with jax.set_mesh(mesh):
        key, scale = jax.random.key(0), jax.device_put(np.arange(4.0), PartitionSpec("columns"))
        for chosen in None, mesh, other:
            found = jaxsbl.monte_carlo(shifted, key, 9, args=(scale,), mesh=chosen, progress=False)
            np.testing.assert_allclose(found, expected, rtol=1e-6)
        if axis_type == AxisType.Explicit:
            with np.testing.assert_raises_regex(ValueError, "pass it through args"):
                jaxsbl.monte_carlo(lambda key: shifted(key, scale), key, 9, progress=False)


def check_atoms(axis_type):
    dictionary, data, noise = sparse(np.random.default_rng(0), 16, 40_000, 2, 30, 15)
    mesh = jax.make_mesh((4,), ("atoms",), (axis_type,))
    split = jax.device_put(dictionary, NamedSharding(mesh, PartitionSpec(None, "atoms")))
    compiled = jax.jit(jaxsbl.fit).lower(split, data, noise=noise).compile()
    for whole in ("16,40000", "40000,16"):
        assert whole not in compiled.as_text(), "a device holds the whole dictionary"
    assert "window={size=40000" not in compiled.as_text(), "a running sum takes quadratic time"
    fit = compiled(split, data, noise=noise)
    assert reference.optimality(dictionary, data, fit.gamma, noise) < 1.1e-3
    mean = np.asarray(jaxsbl.posterior(split, data, fit).mean)
    residual = data - dictionary @ mean
    assert 0.1 < np.mean(residual**2) / noise < 1


if __name__ == "__main__":
    check_trials()
    check_set_mesh(AxisType.Auto)
    check_set_mesh(AxisType.Explicit)
    check_atoms(AxisType.Auto)
    check_atoms(AxisType.Explicit)
    print("passed")
