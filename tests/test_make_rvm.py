"""The RVM-ν beamformer in MNE's form, applied by MNE's own functions."""

# The imported fixtures are named again as arguments.
# ruff: noqa: F811

import mne
import numpy as np
import pytest
from mne import beamformer
from numpy.testing import assert_allclose, assert_array_equal

from bench.problems import gaussian, generator
from jaxsbl import meeg
from tests.test_meeg import ACTIVE, NOISE, fixed, helmet, respond  # noqa: F401
from tests.test_references import at_cz, forward, recorded, truth  # noqa: F401

mne.set_log_level("error")


@pytest.fixture(scope="module")
def scene(helmet):
    """Raw data of two sources correlated at 0.99, their courses, the forward model, the noise."""
    evoked, courses = respond(generator(), helmet, 0.99, 3000)
    return mne.io.RawArray(evoked.data, helmet[0]), courses, *helmet[1:]


def as_evoked(raw):
    return mne.EvokedArray(raw.get_data(), raw.info)


def peaks(power):
    return sorted(np.argsort(np.ravel(power))[-2:])


def test_every_container_gives_the_correlated_time_courses(scene):
    raw, courses, forward, noise_cov = scene
    epochs = mne.make_fixed_length_epochs(raw, 0.5)
    normals = fixed(forward)["source_nn"][ACTIVE]
    for inst in (raw, epochs, as_evoked(raw), mne.compute_raw_covariance(raw), [raw, epochs]):
        filters = meeg.make_rvm(inst, forward, noise_cov, pick_ori="vector", weight_norm=None)
        moments = beamformer.apply_lcmv_raw(raw, filters).data[ACTIVE]
        error = np.einsum("lk,lkt->lt", normals, moments) - courses
        assert np.linalg.norm(error) < 0.12 * np.linalg.norm(courses)
    assert not epochs.preload
    trials = beamformer.apply_lcmv_epochs(epochs, filters)
    assert_allclose(trials[1].data[ACTIVE], moments[..., 300:600])


@pytest.mark.parametrize("pick_ori", [None, "max-power"])
def test_the_default_map_peaks_at_the_sources_and_noise_has_unit_power(rng, scene, pick_ori):
    raw, _, forward, _ = scene
    filters = meeg.make_rvm(raw, forward, pick_ori=pick_ori)
    assert peaks(beamformer.apply_lcmv_cov(mne.compute_raw_covariance(raw), filters).data) == ACTIVE
    noise = mne.EvokedArray(NOISE * gaussian(rng, (69, 3000)), raw.info)
    # A sphere leaves two orientations that MEG can see.
    power = np.mean(beamformer.apply_lcmv(noise, filters).data ** 2, axis=1)
    assert_allclose(power, 1 if pick_ori else 2, rtol=0.2)


@pytest.mark.parametrize("weight_norm", [None, "unit-noise-gain"])
def test_the_filters_are_mnes_lcmv_on_the_covariance_of_uncorrelated_sources(scene, weight_norm):
    raw, courses, forward, noise_cov = scene
    forward, evoked = fixed(forward), as_evoked(raw)
    gain = forward["sol"]["data"][:, ACTIVE].astype(float)
    matrix = gain * np.mean(courses**2, axis=1) @ gain.T + noise_cov.data
    uncorrelated = mne.Covariance(matrix, raw.ch_names, [], [], 3000)
    theirs = beamformer.make_lcmv(
        raw.info, forward, uncorrelated, 0.0, noise_cov, weight_norm=weight_norm
    )
    ours = meeg.make_rvm(raw, forward, noise_cov, weight_norm=weight_norm)
    found, expected = (beamformer.apply_lcmv(evoked, x).data for x in (ours, theirs))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_conditions_share_one_filter(rng, helmet):
    info, forward, noise_cov = helmet
    gain = fixed(forward)["sol"]["data"][:, ACTIVE]
    evokeds = [
        mne.EvokedArray(
            np.outer(field, 2e-8 * gaussian(rng, 60)) + NOISE * gaussian(rng, (69, 60)), info
        )
        for field in gain.T
    ]
    filters = meeg.make_rvm(evokeds, fixed(forward), noise_cov, weight_norm=None)
    assert_allclose((filters["weights"] @ filters["whitener"] @ gain)[ACTIVE], np.eye(2), atol=0.02)
    with pytest.raises(ValueError, match=f"conditions 0 and 1 differ in {info.ch_names[4]}"):
        meeg.make_rvm([evokeds[0], evokeds[1].drop_channels(info.ch_names[4])], forward, noise_cov)


def test_a_cross_spectrum_gives_dics_filters_and_both_kinds_are_saved(scene, tmp_path):
    raw, _, forward, noise_cov = scene
    epochs = mne.make_fixed_length_epochs(raw, 0.1, preload=True).apply_baseline((None, None))
    csd = mne.time_frequency.csd_fourier(epochs, fmin=15, fmax=85).mean([20, 60], [50, 80])
    dics, lcmv = (meeg.make_rvm(inst, forward, noise_cov) for inst in (csd, raw))
    power = beamformer.apply_dics_csd(csd, dics)[0].data
    assert [peaks(band) for band in power.T] == [ACTIVE] * 2

    pytest.importorskip("h5io")
    dics.save(tmp_path / "rvm-dics.h5")
    lcmv.save(tmp_path / "rvm-lcmv.h5")
    read = [beamformer.read_beamformer(tmp_path / f"rvm-{kind}.h5") for kind in ("dics", "lcmv")]
    assert_array_equal(beamformer.apply_dics_csd(csd, read[0])[0].data, power)
    assert_array_equal(*(beamformer.apply_lcmv_raw(raw, x).data for x in (lcmv, read[1])))


@pytest.mark.parametrize("is_referenced", [True, False])
def test_electrodes_may_get_their_average_reference_before_or_after(forward, truth, is_referenced):
    moments, signal, noise = truth
    evoked = at_cz(recorded(signal + noise))
    if is_referenced:
        evoked.set_eeg_reference(projection=True)
    filters = meeg.make_rvm(evoked, forward, pick_ori="vector", weight_norm=None)
    if not is_referenced:
        evoked.set_eeg_reference(projection=True)
    found = beamformer.apply_lcmv(evoked, filters).data[[60, 95]]
    assert np.linalg.norm(found - moments) < 0.15 * np.linalg.norm(moments)


def test_bad_arguments_are_named(scene):
    raw, _, forward, _ = scene
    for inst, options, cause in (
        (raw.get_data(), {}, "inst must be Evoked"),
        ([], {}, "at least one condition"),
        (raw, {"pick_ori": "radial"}, "pick_ori must be"),
        (raw, {"pick_ori": "normal"}, "surf_ori"),
        (raw, {"weight_norm": "unit"}, "weight_norm must be"),
    ):
        with pytest.raises(ValueError, match=cause):
            meeg.make_rvm(inst, forward, **options)
