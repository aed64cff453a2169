"""The beamformers and MUSIC against their textbook formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import find_peaks

import jaxsbl
from bench.problems import GRID, add_noise, correlated, gaussian, line_array, sparse
from jaxsbl import Blocks
from tests import reference
from tests.reference import adjoint


def unit_gain(dictionary, covariance, size):
    """LCMV weights, and the trace of each block's gain."""
    blocks = dictionary.reshape(len(dictionary), -1, size).swapaxes(0, 1)
    filters = np.linalg.solve(covariance, blocks)
    gains = np.linalg.inv(adjoint(blocks) @ filters)
    weights = (filters @ gains).swapaxes(0, 1).reshape(dictionary.shape)
    return weights, np.trace(gains, axis1=1, axis2=2).real


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("complex_", "size", "atoms"), [(True, 1, 24), (False, 3, 24), (True, 2, 9000)]
)
def test_beamformers_equal_their_formulas(rng, complex_, size, atoms):
    dictionary, data, _ = sparse(rng, 8, atoms, 3, 40, 10, complex_)
    noise, prior = rng.uniform(0.1, 1, 8), Blocks(size)
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=prior)
    sample = reference.sample_covariance(data)
    loaded = sample + 0.1 * np.mean(np.diag(sample).real / noise) * np.diag(noise)
    sigma = reference.model_covariance(dictionary, fit.gamma, noise, size)
    wiener = np.linalg.solve(sigma, dictionary) * np.repeat(fit.gamma, size)
    options = {"noise": noise, "prior": prior}
    for beamformer, (weights, gain) in [
        (jaxsbl.mvab(dictionary, data, **options), unit_gain(dictionary, sample, size)),
        (
            jaxsbl.mvab(dictionary, data, loading=0.1, **options),
            unit_gain(dictionary, loaded, size),
        ),
        (jaxsbl.bartlett(dictionary, data, **options), unit_gain(dictionary, np.diag(noise), size)),
        (jaxsbl.rvm_nu(dictionary, data, fit), unit_gain(dictionary, sigma, size)),
        (jaxsbl.rvm_gamma(dictionary, data, fit), (wiener, fit.gamma)),
    ]:
        courses = adjoint(weights) @ data
        power = np.mean(np.abs(courses) ** 2, axis=1).reshape(-1, size).sum(axis=1)
        passed = (noise @ np.abs(weights) ** 2).reshape(-1, size).sum(axis=1)
        assert_allclose(beamformer.weights, weights, atol=1e-10)
        assert_allclose(beamformer.gain, gain, rtol=1e-9)
        assert_allclose(beamformer.apply(data), courses, atol=1e-10)
        assert_allclose(beamformer.power, power, rtol=1e-9)
        assert_allclose(beamformer.normalized * passed, power, rtol=1e-9)
    assert beamformer.apply(data[:, 0]).shape == (atoms,)


@pytest.mark.parametrize("snapshots", [1, 4])
def test_mvab_says_when_it_needs_loading(rng, snapshots):
    dictionary = line_array(16, GRID)
    data, _ = add_noise(rng, dictionary[:, [110]] @ gaussian(rng, (1, snapshots), True), 20)
    with pytest.raises(ValueError, match="needs loading"):
        jaxsbl.mvab(dictionary, data)
    assert np.argmax(jaxsbl.mvab(dictionary, data, loading=0.5).power) == 110


def test_the_normalized_map_is_flat_on_noise(rng):
    dictionary = gaussian(rng, (12, 60)) * np.repeat(10 ** rng.uniform(-2, 2, 20), 3)
    noise = 10 ** rng.uniform(-3, 3, 12)
    data = np.sqrt(noise)[:, None] * gaussian(rng, (12, 20_000))
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=Blocks(3))
    assert_allclose(jaxsbl.rvm_nu(dictionary, data, fit).normalized, 1, atol=0.05)
    assert_allclose(
        jaxsbl.mvab(dictionary, data, noise=noise, prior=Blocks(3)).normalized, 1, atol=0.05
    )


def strongest(spectrum, count):
    spectrum = np.asarray(spectrum)
    peaks = find_peaks(spectrum)[0]
    return np.sort(GRID[peaks[np.argsort(spectrum[peaks])[-count:]]])


def test_music_equals_its_formula_and_counts_the_sources(rng):
    dictionary = line_array(10, GRID)
    data, _ = add_noise(rng, line_array(10, [-20, 25]) @ gaussian(rng, (2, 200), True), 10)
    tail = np.linalg.eigh(reference.sample_covariance(data))[1][:, :8]
    expected = 10 / np.sum(np.abs(adjoint(tail) @ dictionary) ** 2, axis=0)
    assert_allclose(jaxsbl.music(dictionary, data, 2), expected, rtol=1e-3)
    assert_allclose(jaxsbl.music(dictionary, data), expected, rtol=1e-3)


def test_rvm_music_finds_identical_waveforms(rng):
    dictionary = line_array(10, GRID)
    data, _ = add_noise(rng, line_array(10, [-20, 25]) @ correlated(rng, 2, 200, 1.0, True), 10)
    model = jaxsbl.model_covariance(dictionary, jaxsbl.fit(dictionary, data))
    spectrum = jaxsbl.music(dictionary, model)
    assert_allclose(strongest(spectrum, 2), [-20, 25], atol=1)
    assert spectrum[np.array([70, 115])].min() > 50 * jaxsbl.music(dictionary, data, 2).max()


@pytest.mark.parametrize("sources", [3, 17])
def test_music_on_a_large_dictionary(rng, sources):
    dictionary, data, _ = sparse(rng, 24, 9000, sources, 100, 30)
    tail = np.linalg.eigh(reference.sample_covariance(data))[1][:, :-sources]
    expected = np.sum(dictionary**2, axis=0) / np.sum((tail.T @ dictionary) ** 2, axis=0)
    assert_allclose(jaxsbl.music(dictionary, data, sources), expected, rtol=2e-3)
