"""Saved results open again, and print readably."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsbl
from jaxsbl import Blocks, doa


@pytest.fixture(scope="module")
def stored():
    """A Fit with its inputs and posterior mean, a Found and a Learned, pickled at 797d587."""
    return pickle.loads((Path(__file__).parent / "stored" / "version_1.pickle").read_bytes())


def test_version_1_opens_whole(stored):
    fit, found, learned = stored["fit"], stored["found"], stored["learned"]
    assert (fit.block_size, fit.snapshots, fit.rho, fit.converged) == (2, 20, 0.5, True)
    assert_allclose(fit.gamma, [0, 1.468016, 0, 3.2899e-4, 0, 0], rtol=1e-4)
    mean = jaxsbl.posterior(stored["dictionary"], stored["data"], fit).mean
    assert_allclose(mean, stored["mean"], atol=1e-5)
    assert repr(found) == (
        "Found(converged, count=1, azimuth=[19.74], elevation=[0.00], power=[1.081], noise=0.1035)"
    )
    assert_allclose(learned.costs, [-9.158338, -9.300782, -9.314021])
    assert learned.params["gain"].shape == (6,)
    assert learned.fit.cost == learned.costs[-1]


def assert_equal(copy, original):
    assert jax.tree.structure(copy) == jax.tree.structure(original)
    jax.tree.map(assert_array_equal, copy, original)
    assert repr(copy) == repr(original)


def test_results_round_trip(stored, tmp_path):
    dictionary, data = stored["dictionary"], stored["data"]
    fit = jaxsbl.fit(dictionary, data, prior=Blocks(2, 0.5))
    batch = jax.tree.map(lambda x: np.stack([x, x]), (fit, stored["found"]))
    assert_equal(pickle.loads(pickle.dumps(stored["learned"])), stored["learned"])
    for result in *batch, stored["found"], fit:
        assert_equal(pickle.loads(pickle.dumps(result)), result)
        np.savez(tmp_path / "result.npz", **vars(result))
        with np.load(tmp_path / "result.npz") as file:
            loaded = type(result)(**file)
        assert_equal(loaded, result)
    assert not stored["fit"].is_impulsive
    mean = jax.jit(jaxsbl.posterior)(dictionary, data, loaded).mean
    assert_allclose(mean, stored["mean"], atol=1e-3)


def test_reprs_summarise(stored):
    batch = jax.tree.map(lambda x: np.stack([x, x]), stored["found"])
    assert repr(batch) == "Found(2 of 2 trials converged, 1 to 1 sources each)"
    filters = jaxsbl.bartlett(np.eye(3, 2), [1.0, 2.0, 0.0], noise=1.0)
    assert repr(filters) == "Beamformer(2 filters on 3 sensors, highest power 4 at block 1)"
    for result in filters, stored["found"]:
        assert repr(jax.eval_shape(lambda x: x, result)).startswith(type(result).__name__)
    assert isinstance(stored["found"], doa.Found)
