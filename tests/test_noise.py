"""Estimating the noise."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat
from scipy.signal import butter, find_peaks, lfilter

import jaxsbl
from bench.noise import error, trial
from bench.problems import (
    GRID,
    TABLE_1_NOISE,
    add_noise,
    ar1,
    gaussian,
    gaussian_kernel,
    line_array,
    sparse,
    table_1,
)
from jaxsbl import Covariance, ImpulsiveNoise, ScaledNoise, SensorNoise
from tests import reference

fit_each = jax.jit(jax.vmap(jaxsbl.fit, (None, 0)))


@pytest.mark.parametrize("correlation", [0.0, 0.995, 1.0])
def test_many_snapshots(rng, correlation, figure):
    fits = fit_each(line_array(10, GRID), np.stack([table_1(rng, correlation) for _ in range(100)]))
    assert fits.converged.all()
    assert figure("worst error", np.abs(fits.noise / TABLE_1_NOISE - 1).max()) <= 0.18


@pytest.mark.parametrize("sources", [2, 3])
def test_one_snapshot(rng, sources, figure):
    def draw():
        steering = line_array(20, rng.uniform(-60, 60, sources))
        return add_noise(rng, steering @ gaussian(rng, sources, True), 20)

    data, noise = map(np.array, zip(*(draw() for _ in range(60)), strict=True))
    fits = fit_each(line_array(20, GRID), data)
    assert fits.converged.all()
    assert 0.8 < figure("median over the truth", np.median(fits.noise / noise)) < 1.4


def test_two_radar_targets_within_one_beam(recordings, figure):
    snapshot = loadmat(recordings / "radar" / "realData_demo.mat")["bv_final"][0, :10]
    dictionary = line_array(10, GRID)
    fit = jaxsbl.fit(dictionary, snapshot)
    gamma = np.asarray(fit.gamma)
    peaks = find_peaks(gamma)[0]
    strongest = np.sort(GRID[peaks[np.argsort(gamma[peaks])[-2:]]])
    assert_allclose(figure("peaks", strongest), [0, 7], atol=1.5)


@pytest.mark.parametrize(
    "cell",
    [
        (40, 100, 1, 12, 30, False),
        (40, 100, 1, 12, 20, True),
        (40, 100, 1, 3, 40, False),
        (48, 48, 1, 4, 20, False),
        (48, 48, 1, 18, 40, True),
        (40, 100, 19, 24, 30, False),
        (40, 100, 20, 24, 30, False),
        (40, 100, 200, 30, 10, False),
    ],
)
def test_an_unknown_noise_costs_little(rng, cell, figure):
    told, found, ratio, _ = np.transpose([trial(rng, *cell) for _ in range(25)])
    assert figure("loss in dB", np.median(found - told)) < 0.7
    assert_allclose(figure("noise over the truth", np.median(ratio)), 1, atol=0.2)


@pytest.mark.parametrize("snapshots", [31, 32])
def test_more_sources_than_snapshots_are_not_taken_for_noise(rng, snapshots):
    dictionary, data, noise = sparse(rng, 120, 80, 50, snapshots, 30)
    assert_allclose(jaxsbl.fit(dictionary, data).noise, noise, rtol=0.1)


def low_passed(rng, sensors, cutoff, snapshots=200):
    noise = lfilter(*butter(4, cutoff), gaussian(rng, (sensors, 300 + snapshots)))[:, 300:]
    return noise / noise.std()


@pytest.mark.parametrize("cutoff", [0.99, 0.3, 0.05])
def test_noise_that_is_correlated_in_time(rng, cutoff, figure):
    dictionary = gaussian(rng, (40, 100))
    signal = dictionary[:, :3] @ gaussian(rng, (3, 200))
    fits = [jaxsbl.fit(dictionary, low_passed(rng, 40, cutoff), prune=True) for _ in range(60)]
    assert figure("false alarms", sum(fit.gamma.any() for fit in fits)) <= 3
    fit = jaxsbl.fit(dictionary, signal + low_passed(rng, 40, cutoff), prune=True)
    assert np.flatnonzero(fit.gamma).tolist() == [0, 1, 2]
    assert_allclose(fit.noise, 1, atol=0.1)


def test_a_dictionary_that_is_a_little_wrong_buys_no_atoms_with_more_data(rng, figure):
    dictionary, counts = gaussian(rng, (20, 100)), []
    for snapshots in [100, 100_000] * 10:
        sources = dictionary[:, :3] * (1 + 0.03 * gaussian(rng, (20, 1)))
        data = sources @ gaussian(rng, (3, snapshots)) + 0.1 * gaussian(rng, (20, snapshots))
        covariance = Covariance(reference.sample_covariance(data), snapshots)
        gamma = jaxsbl.fit(dictionary, covariance, noise=0.01, prune=True).gamma
        assert gamma[:3].all()
        counts.append(np.count_nonzero(gamma))
    assert figure("atoms", np.mean(counts[1::2])) < np.mean(counts[::2]) + 0.7 < 5


def four_sources(rng, noise):
    dictionary, truth = gaussian(rng, (40, 100)), np.zeros((100, noise.shape[1]))
    truth[:4] = gaussian(rng, (4, noise.shape[1]))
    return dictionary, dictionary @ truth + noise, truth


def test_a_known_shape_at_one_level_for_all_bins(rng):
    shapes = np.stack([ar1(12, 0.6), 4 * np.eye(12)])
    dictionary = gaussian(rng, (2, 12, 30))
    noise = 0.3 * np.linalg.cholesky(shapes) @ gaussian(rng, (2, 12, 200))
    data = dictionary[..., :2] @ gaussian(rng, (2, 2, 200)) + noise
    fit = jaxsbl.fit(dictionary, data, noise=ScaledNoise(1e-20 * shapes))
    assert_allclose(fit.noise, fit.noise[0, 0, 0] * shapes, rtol=1e-4, atol=1e-7)
    assert_allclose(fit.noise[0, 0, 0], 0.09, rtol=0.05)
    assert_allclose(jaxsbl.fit(dictionary, data, noise=fit.noise).gamma, fit.gamma, atol=2e-3)


def test_a_variance_for_each_sensor_in_any_units(rng, figure):
    variances = 0.3 * 10 ** rng.uniform(-1.25, 1.25, 40)
    dictionary, data, _ = four_sources(rng, variances[:, None] ** 0.5 * gaussian(rng, (40, 400)))
    fit = jaxsbl.fit(dictionary, data, noise=SensorNoise(), prune=True)
    assert np.flatnonzero(fit.gamma).tolist() == [0, 1, 2, 3]
    assert figure("median error", np.median(abs(fit.noise / variances - 1))) < 0.08

    units = np.where(np.arange(40) < 20, 1e-13, 1e-5)[:, None]
    data[7] = 0
    other = jaxsbl.fit(units * dictionary, units * data, noise=SensorNoise(), prune=True)
    assert_allclose(other.gamma, fit.gamma, rtol=0.02)
    again = jaxsbl.fit(units * dictionary, units * data, noise=other.noise, prune=True)
    assert_allclose(again.gamma, other.gamma, rtol=0.01)


def test_outlying_snapshots(rng, figure):
    loudness = 1.5 / rng.chisquare(1.5, 400)
    dictionary, data, truth = four_sources(rng, loudness**0.5 * gaussian(rng, (40, 400)))
    fit = jaxsbl.fit(dictionary, data, noise=ImpulsiveNoise(), prune=True)
    assert np.flatnonzero(fit.gamma).tolist() == [0, 1, 2, 3]
    assert_allclose(fit.noise, 1, atol=0.25)
    assert_allclose(jaxsbl.rvm_nu(dictionary, data, fit).power[:4], 1, atol=0.25)
    told = [
        reference.posterior(dictionary[:, :4], snapshot, np.ones(4), variance)[0]
        for snapshot, variance in zip(data.T, loudness, strict=True)
    ]
    best = 10 * np.log10(np.sum((np.transpose(told) - truth[:4]) ** 2) / np.sum(truth**2))
    assert figure("dB above the oracle", error(dictionary, data, fit, truth) - best) < 0.3


def test_outlying_samples_in_a_regression(rng, figure):
    points = rng.uniform(-10, 10, (100, 1))
    kernel, curve = gaussian_kernel(points, 3.0), np.sinc(points[:, 0] / np.pi)
    data = curve + np.where(np.arange(100) < 15, 5, 0.05) * gaussian(rng, 100)
    fit = jaxsbl.fit(kernel, data, noise=ImpulsiveNoise())
    residual = kernel @ jaxsbl.posterior(kernel, data, fit).mean - curve
    assert figure("error", np.sqrt(np.mean(residual**2))) < 0.035


@pytest.mark.parametrize("model", [SensorNoise(), ImpulsiveNoise()], ids=repr)
def test_the_models_lose_little_on_white_noise(rng, model):
    dictionary, data, truth = four_sources(rng, gaussian(rng, (40, 400)))
    errors = [
        error(dictionary, data, jaxsbl.fit(dictionary, data, noise=noise, prune=True), truth)
        for noise in (1.0, model)
    ]
    assert errors[1] < errors[0] + 0.1


@pytest.mark.parametrize(
    ("noise", "change", "message"),
    [
        (ScaledNoise(np.ones(5)), None, r"\(5,\)"),
        (ScaledNoise(np.ones((12, 12)) - np.eye(12)), None, "semidefinite"),
        (ScaledNoise(np.zeros((12, 12))), None, "all zeros"),
        (SensorNoise(), lambda data: data[:, 0], "one snapshot"),
        (ImpulsiveNoise(), lambda data: Covariance(data @ data.T, 40), "Covariance"),
    ],
)
def test_what_the_models_refuse(rng, noise, change, message):
    dictionary, data, _ = sparse(rng, 12, 30, 3, 40, 15)
    with pytest.raises(ValueError, match=message):
        jaxsbl.fit(dictionary, change(data) if change else data, noise=noise)


def test_a_noise_that_is_given_too_high_does_not_prune_slow_sources(rng):
    dictionary = gaussian(rng, (40, 100))
    data = dictionary[:, :3] @ low_passed(rng, 3, 0.05) + 0.1 * gaussian(rng, (40, 200))
    fit = jaxsbl.fit(dictionary, data, noise=10.0, prune=True)
    assert np.flatnonzero(fit.gamma).tolist() == [0, 1, 2]


def test_weak_sources_in_one_snapshot_do_not_prune_the_strong(rng):
    lags = np.subtract.outer(*[np.arange(384)] * 2) % 384
    dictionary, truth = 0.96**lags, rng.exponential(1.5, 384) * (np.arange(384) % 16 == 0)
    data = dictionary @ truth + 0.2 * rng.standard_normal(384)
    fit = jaxsbl.fit(dictionary, data, noise=0.04, prune=True)
    assert np.all(np.convolve(fit.gamma, np.ones(3), "same")[truth > 1] > 0)
