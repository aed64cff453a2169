"""Geometries, steering, simulation, the Cramér-Rao bound and the error measure."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bench.problems import GRID, TABLE_1_ANGLES, TABLE_1_POWERS, delayed, line_array
from jaxsbl import doa
from jaxsbl.doa.region import search_region
from tests import reference


def test_geometries():
    assert doa.ula(3).tolist() == [[0, 0, 0], [0, 0.5, 0], [0, 1, 0]]
    assert doa.nested(3, 3, 1)[:, 1].tolist() == [0, 1, 2, 3, 7, 11]
    assert doa.coprime(2, 3, 1)[:, 1].tolist() == [0, 2, 3, 4]
    assert doa.rectangular(2, 2, 1).tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]
    assert_allclose(np.linalg.norm(np.diff(doa.circular(7), axis=0), axis=1), 0.5)
    with pytest.raises(ValueError, match="common factor"):
        doa.coprime(2, 4)
    with pytest.raises(ValueError, match="sensors"):
        doa.ula(0)


def test_steering_has_the_sign_of_physical_delays(rng):
    assert_allclose(doa.steering(doa.ula(10), GRID), line_array(10, GRID), atol=1e-5)
    positions, tone = rng.uniform(-1, 1, (5, 3)), np.cos(2 * np.pi * 10 * np.arange(64) / 64)
    phasors = np.fft.rfft(delayed(tone, 6400, positions, 30, 20))[:, [10]] / 32
    assert_allclose(doa.steering(positions, 30, 20, 343 / 1000), phasors, atol=1e-4)
    assert doa.steering(positions, GRID, wavelength=[1, 2]).shape == (2, 5, 180)


def test_near_field_steering():
    positions, source = doa.ula(6), 2 * np.array([np.cos(0.5), np.sin(0.5), 0])
    ranges = np.linalg.norm(positions - source, axis=1)
    near = doa.steering(positions, np.degrees(0.5), distance=2)[:, 0]
    assert_allclose(near, 2 / ranges * np.exp(-2j * np.pi * (ranges - 2)), atol=1e-5)
    far = doa.steering(positions, GRID, distance=1e9)
    assert_allclose(far, doa.steering(positions, GRID), atol=1e-5)


def scene_covariance(angles, sources, noise):
    steering = line_array(10, angles)
    return steering @ sources @ steering.conj().T + noise * np.eye(10)


def table_1_sources(correlation):
    deviations = np.sqrt(TABLE_1_POWERS)
    return (correlation + (1 - correlation) * np.eye(4)) * np.outer(deviations, deviations)


def test_simulated_snapshots_have_the_scenes_covariance():
    scene = {"power": TABLE_1_POWERS, "correlation": 0.6, "snr": 3, "snapshots": 100_000}
    data = doa.simulate(jax.random.key(0), doa.ula(10), TABLE_1_ANGLES, **scene)
    expected = scene_covariance(TABLE_1_ANGLES, table_1_sources(0.6), 29.85 / 10**0.3)
    assert_allclose(reference.sample_covariance(data), expected, atol=0.7)


def bound_by_differences(covariance, unknowns):
    """From the Fisher information of 200 snapshots, at unknowns of 0."""
    slopes = [(covariance(step) - covariance(-step)) / 2e-5 for step in 1e-5 * np.eye(unknowns)]
    whitened = np.linalg.solve(covariance(np.zeros(unknowns)), slopes)
    return np.sqrt(np.diag(np.linalg.inv(200 * np.einsum("pij,qji->pq", whitened, whitened).real)))


@pytest.mark.parametrize("correlation", [0.0, 0.995])
def test_the_bound_inverts_the_full_fisher_information(correlation):
    def covariance(unknowns):
        parts = unknowns[4:20].reshape(4, 4)
        sources = table_1_sources(correlation) + parts + parts.T + 1j * (parts - parts.T)
        return scene_covariance(TABLE_1_ANGLES + unknowns[:4], sources, 29.85 + unknowns[20])

    scene = {"power": TABLE_1_POWERS, "correlation": correlation, "snr": 0}
    bound = doa.cramer_rao(doa.ula(10), TABLE_1_ANGLES, **scene)
    assert_allclose(bound, bound_by_differences(covariance, 21)[:4], rtol=1e-3)


def test_a_complex_source_covariance():
    sources = np.array([[2, 1j], [-1j, 1]])
    scene = {"correlation": sources, "snr": 10, "snapshots": 100_000}
    data = doa.simulate(jax.random.key(0), doa.ula(10), [0, 8], **scene)
    expected = scene_covariance(np.array([0, 8]), sources, 0.3)
    assert_allclose(reference.sample_covariance(data), expected, atol=0.07)


def test_the_bound_on_more_sources_than_sensors():
    positions, angles = doa.nested(2, 2), np.linspace(-50, 50, 5)

    def covariance(unknowns):
        phases = np.outer(positions[:, 1], np.sin(np.radians(angles + unknowns[:5])))
        steering = np.exp(2j * np.pi * phases)
        return steering * (1 + unknowns[5:10]) @ steering.conj().T + (0.5 + unknowns[10]) * np.eye(
            4
        )

    assert_allclose(
        doa.cramer_rao(positions, angles), bound_by_differences(covariance, 11)[:5], 1e-3
    )
    assert np.isinf(doa.cramer_rao(doa.ula(4), angles)).all()


def test_errors_match_one_to_one():
    assert_allclose(doa.angular_error([1.1, np.nan, 2.9], [2.0, 0.0]), [0.9, 1.1], atol=1e-4)
    assert_allclose(doa.angular_error([10.0], [50.0, 11.0]), [np.nan, 1], atol=1e-4)
    assert_allclose(doa.angular_error([0.0], [180.0], 89.0, 89.0), [2], atol=1e-4)


@pytest.mark.parametrize(
    ("spans", "area"),
    [
        ([[1, 0, 0]], 180),
        ([[0, 0, 1]], 180),
        ([[1, 2, 2]], 180),
        ([[1, 0, 0], [0, 1, 0]], 20_626),
        ([[1, 1, 0], [0, 0, 1]], 20_626),
        (np.eye(3), 41_253),
    ],
)
def test_the_search_covers_all_that_the_geometry_tells_apart(rng, spans, area):
    positions = rng.uniform(0, 1, (6, len(spans))) @ np.array(spans, float)
    region = jax.device_put(search_region(positions, np.array(1.0), None, None, None))
    assert_allclose(region.step ** len(region.free) * region.points, area, rtol=1e-3)
    searched = np.asarray(region.directions(region.grid())) @ positions.T
    directions = rng.standard_normal((200, 3))
    leads = directions / np.linalg.norm(directions, axis=1, keepdims=True) @ positions.T
    assert np.abs(leads[:, None] - searched).max(axis=2).min(axis=1).max() < 0.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: doa.steering(np.ones((3, 5)), 0), r"\(3, 5\)"),
        (lambda: doa.steering(doa.ula(3), np.nan), "finite"),
        (lambda: doa.steering(doa.ula(3), 0.0, wavelength=-1.0), "wavelength"),
        (lambda: doa.simulate(jax.random.key(0), doa.ula(3), 0, correlation=2), "correlation"),
        (lambda: doa.cramer_rao(doa.ula(3), [0, 20], correlation=np.eye(3)), r"\(3, 3\)"),
        (lambda: doa.cramer_rao(doa.ula(3), [0, 20], correlation=[[1, 2j], [-2j, 1]]), "semidef"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
