"""Directions from simulated scenes and real recordings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat

import jaxsbl
from bench.problems import SEED, gaussian, line_array
from jaxsbl import Status, doa
from tests.test_gradients import assert_derivative

KEY, LINE, RING = jax.random.key(SEED), doa.ula(10), doa.circular(8)
ANGLES = np.array([-40.3, -10.6, 25.4])


def on_the_line(key, azimuth, power, snr, correlation):
    data = doa.simulate(key, LINE, azimuth, power=power, snr=snr, correlation=correlation)
    found = doa.locate(data, LINE)
    return found, doa.angular_error(found.azimuth, azimuth)


def study(azimuth=ANGLES, power=(1, 1, 1), snr=20, correlation=0, trials=256):
    args = [np.asarray(x, float) for x in (azimuth, power, snr, correlation)]
    return jaxsbl.monte_carlo(on_the_line, KEY, trials, args=args, batch_size=16, progress=False)


@pytest.mark.parametrize(("snr", "correlation"), [(10, 0), (20, 0), (30, 0), (20, 0.995), (30, 1)])
def test_count_and_accuracy_reach_the_bound(snr, correlation, figure):
    found, errors = study(snr=snr, correlation=correlation)
    bound = doa.cramer_rao(LINE, ANGLES, snr=float(snr), correlation=float(correlation))
    assert found.converged.all()
    assert figure("count right", np.mean(found.count == 3)) >= 0.95
    assert figure("RMSE over the bound", np.sqrt(np.mean(errors**2) / np.mean(bound**2))) < 1.12
    assert_allclose(np.median(found.noise), 3 / 10 ** (snr / 10), rtol=0.02)


def test_pure_noise_has_no_sources(figure):
    found, _ = study(snr=-100)
    assert figure("count right", np.mean(found.count == 0)) >= 0.95
    assert np.isnan(found.azimuth[found.count == 0]).all()


def test_sources_come_strongest_first_with_their_powers():
    found, _ = study(power=(1, 9, 3), trials=16)
    assert_allclose(np.median(found.azimuth[:, :3], axis=0), ANGLES[[1, 2, 0]], atol=0.1)
    assert_allclose(np.median(found.power[:, :3], axis=0), [9, 3, 1], rtol=0.1)


@pytest.mark.parametrize("azimuth", [90.0, -89.0, 10.5, 10.0])
def test_endfire_and_midway_sources_are_counted_once(azimuth):
    found, _ = study([azimuth, 0, 0], (1, 0, 0), trials=32)
    assert np.mean(found.count == 1) >= 0.95
    assert np.all(np.abs(found.azimuth[:, 0]) <= 90)
    # At half a wavelength the two endfire directions give the same data.
    assert_allclose(np.abs(found.azimuth[:, 0]), abs(azimuth), atol=3 if abs(azimuth) > 80 else 0.1)


def test_identical_waveforms():
    found, errors = study([-20, 25, 0], (1, 1, 0), snr=10, correlation=1, trials=16)
    assert np.median(found.count) == 2
    assert errors[:, :2].max() < 0.5


def test_more_sources_than_sensors(figure):
    def trial(key):
        data = doa.simulate(key, doa.nested(3, 3), np.linspace(-60, 60, 9), snapshots=500)
        found = doa.locate(data, doa.nested(3, 3))
        return found.count, doa.angular_error(found.azimuth, np.linspace(-60, 60, 9))

    count, errors = jaxsbl.monte_carlo(trial, KEY, 64, progress=False)
    assert figure("count right", np.mean(count == 9)) >= 0.95
    assert np.median(errors) < 0.25


def test_asking_for_too_many_gives_nan_in_any_units():
    data = np.asarray(doa.simulate(KEY, LINE, [-20.0, 25.0], power=[2, 1], snr=20))
    for unit, length in (1.0, 1.0), (1e-13, 0.004):
        found = doa.locate(unit * data, length * LINE + 1, wavelength=length, sources=10, grid=180)
        assert_allclose(found.azimuth, [-20, 25] + [np.nan] * 8, atol=0.1)
    assert doa.locate(0 * data, LINE, sources=10, grid=180).count == 0
    with pytest.raises(ValueError, match="data must be finite"):
        doa.locate(np.nan * data, LINE, sources=10, grid=180)

    # A range narrows the search, and says on which side of the line the sources are.
    behind = doa.locate(data, LINE, sources=10, azimuth=(100, 260), grid=180)
    assert_allclose(behind.azimuth[:2], [200, 155], atol=0.1)
    with pytest.warns(UserWarning, match="ambiguous"):
        doa.locate(data, 2 * LINE, sources=10, grid=180)
    with pytest.warns(jaxsbl.ConvergenceWarning, match="grid"):
        doa.locate(data, 10 * LINE + np.sin(7 * LINE), sources=10, grid=180, wavelength=0.3)


def test_traced_positions_of_any_geometry(rng):
    @jax.jit
    def find(positions, azimuth, elevation):
        return doa.locate(
            doa.simulate(KEY, positions, azimuth, elevation, snr=30), positions, max_sources=2
        )

    tilted = RING @ np.array([[0.8, 0, -0.6], [0, 1, 0], [0.6, 0, 0.8]])
    for positions, azimuth, elevation in [
        (RING, 0.0, 30.0),
        (RING, 359.9, 0.0),
        (RING, 120.0, 88.0),
        (tilted, 10.0, -10.0),
        (rng.uniform(0, 1, (8, 3)), 200.0, -50.0),
        (doa.ula(8), -35.0, 0.0),
        (doa.ula(8)[:, [1, 0, 2]], 150.0, 0.0),
        (doa.ula(8)[:, [0, 2, 1]], 0.0, -25.0),
    ]:
        found = find(positions, azimuth, elevation)
        assert (found.count, found.status) == (1, Status.CONVERGED), found
        assert 0 <= found.azimuth[0] < 360 or azimuth < 0
        error = doa.angular_error(found.azimuth, azimuth, found.elevation, elevation)
        assert error < (2 if azimuth == 359.9 else 0.2)
    crowded = find(RING, np.array([0.0, 120, 240]), 30.0)
    assert (crowded.count, crowded.status) == (2, Status.TOO_MANY_SOURCES)


@pytest.mark.usefixtures("x64")
def test_directions_differentiate(rng):
    def loss(data, positions):
        found = doa.locate(data, positions, sources=2, elevation=0.0, grid=90)
        return found.azimuth[0] - found.azimuth[1] + found.power[0] + found.noise

    data = np.asarray(doa.simulate(KEY, RING, [40.0, 170.0], power=[2, 1], snapshots=6))
    assert_derivative(rng, loss, data, RING, step=1e-5, rtol=1e-4)


def test_a_manifold_from_a_table_follows_changes_to_it(rng):
    angles = np.arange(-90.0, 91)
    coupling = np.eye(10) + 0.3j * np.eye(10, k=1) + np.diag(0.3 * gaussian(rng, 10, True))
    table = coupling @ line_array(10, angles)

    def manifold(azimuth, elevation):
        return jax.vmap(jnp.interp, (None, None, 0))(azimuth, angles, table)

    data = coupling @ line_array(10, ANGLES) @ gaussian(rng, (3, 200), True)
    data += 0.1 * gaussian(rng, data.shape, True)
    for sign in 1, -1:
        found = doa.locate(data, LINE, manifold=manifold)
        assert found.count == 3
        assert_allclose(np.sort(sign * found.azimuth[:3]), ANGLES, atol=0.06)
        assert_allclose(found.power[:3], 1, rtol=0.25)
        table = table[:, ::-1]


def test_distances_and_their_standard_errors(rng):
    places, scores = np.array([[-20.0, 8.0], [25.0, 15.0]]), []
    sources = places[:, 1] * np.exp(1j * np.radians(places[:, 0]))
    ranges = abs(1j * LINE[:, [1]] - sources)
    response = places[:, 1] / ranges * np.exp(-2j * np.pi * ranges) * [2, 1]
    for _ in range(40):
        data = response @ gaussian(rng, (2, 200), True) + 0.3 * gaussian(rng, (10, 200), True)
        found = jax.device_get(doa.locate(data, LINE, distance=(3, np.inf)))
        errors = np.column_stack([found.azimuth, found.distance])[:2] - places
        scores.append(errors / np.column_stack([found.azimuth_error, found.distance_error])[:2])
    assert_allclose(np.sqrt(np.mean(np.square(scores), axis=0)), 1, atol=0.3)
    assert np.all(found.distance_error[:2] < 0.03 * places[:, 1])
    assert "distance=[" in repr(found)


def test_a_track_keeps_each_source_in_its_place(rng):
    def block(azimuth, amplitudes, init):
        data = line_array(10, azimuth) * amplitudes @ gaussian(rng, (len(azimuth), 200), True)
        return doa.locate(data + gaussian(rng, data.shape, True), LINE, init=init)

    found = block([-30, 20], [3, 2], None)
    for azimuth, amplitudes in [
        ([-27, 22, 60], [2, 3, 4]),
        ([-24, 24, 57], [0, 3, 1]),
        ([-60, 26, 54], [1, 2, 3]),
    ]:
        found = block(azimuth, amplitudes, found)
        assert_allclose(found.azimuth[:3], np.where(amplitudes, azimuth, np.nan), atol=0.5)
        assert_allclose(np.diag(found.covariance).real, found.power)
    with pytest.raises(ValueError, match=r"\(12,\).*\(2,\)"):
        doa.locate(np.ones(10), LINE, sources=2, init=found)


@pytest.mark.parametrize(("elements", "tolerance"), [(10, 1.5), (86, 0.2)])
def test_real_radar(recordings, elements, tolerance, figure):
    snapshot = loadmat(recordings / "radar" / "realData_demo.mat")["bv_final"][0, :elements]
    found = doa.locate(snapshot, doa.ula(elements), sources=2)
    assert_allclose(figure("azimuths", np.sort(found.azimuth)), [0, 7], atol=tolerance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: doa.locate(np.ones((200, 10)), LINE), r"\(200, 10\)"),
        (lambda: doa.locate(np.ones(10), LINE, sources=0), "sources"),
        (lambda: doa.locate(np.ones(10), LINE, wavelength=0), "wavelength"),
        (lambda: doa.locate(np.ones(10), LINE, azimuth=(20, -20)), "ascend"),
        (lambda: doa.locate(np.ones(10), LINE * np.nan), "positions"),
        (lambda: doa.locate(np.ones(8), RING, wavelength=1e-4), "too large"),
        (lambda: doa.locate(np.ones(10), LINE, distance=(5, 2)), r"distance.*\(5, 2\)"),
        (lambda: doa.locate(np.ones(10), LINE, manifold=lambda *_: np.ones(9)), r"\(10,\).*\(9,\)"),
        (lambda: doa.locate(np.ones(10), LINE, manifold=np.ones(10)), "function"),
        (lambda: doa.locate(np.ones(10), LINE, init=[10.0]), "init"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rounding_on_a_long_array_is_not_a_stall(recordings):
    snapshot = loadmat(recordings / "radar" / "realData_demo.mat")["bv_final"][0]
    for phase in range(12):
        assert doa.locate(snapshot * np.exp(1j * phase), doa.ula(86), sources=2).status == 0
