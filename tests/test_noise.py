"""Estimating the noise."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat
from scipy.signal import find_peaks

import jaxsbl
from bench.problems import GRID, TABLE_1_NOISE, add_noise, gaussian, line_array, table_1

fit_each = jax.jit(jax.vmap(jaxsbl.fit, (None, 0)))


@pytest.mark.parametrize("correlation", [0.0, 0.995, 1.0])
def test_many_snapshots(rng, correlation, figure):
    fits = fit_each(line_array(10, GRID), np.stack([table_1(rng, correlation) for _ in range(100)]))
    assert fits.converged.all()
    assert figure("worst error", np.abs(fits.noise / TABLE_1_NOISE - 1).max()) <= 0.25


@pytest.mark.parametrize("sources", [2, 3])
def test_one_snapshot(rng, sources, figure):
    def trial():
        steering = line_array(20, rng.uniform(-60, 60, sources))
        return add_noise(rng, steering @ gaussian(rng, sources, True), 20)

    data, noise = map(np.array, zip(*(trial() for _ in range(60)), strict=True))
    fits = fit_each(line_array(20, GRID), data)
    assert fits.converged.all()
    assert 0.5 < figure("median over the truth", np.median(fits.noise / noise)) < 2


def test_two_radar_targets_within_one_beam(recordings, figure):
    snapshot = loadmat(recordings / "radar" / "realData_demo.mat")["bv_final"][0, :10]
    dictionary = line_array(10, GRID)
    fit = jaxsbl.fit(dictionary, snapshot)
    gamma = np.asarray(fit.gamma)
    peaks = find_peaks(gamma)[0]
    strongest = np.sort(GRID[peaks[np.argsort(gamma[peaks])[-2:]]])
    assert_allclose(figure("peaks", strongest), [0, 7], atol=1.5)
