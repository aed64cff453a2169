"""Source imaging against MNE itself, in simulation, and on a real recording."""

import subprocess
import sys

import mne
import numpy as np
import pytest
from mne.io.constants import FIFF
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import butter, sosfiltfilt

from bench.problems import correlated, gaussian
from bench.recordings import AUDITORY_DIPOLES, auditory
from jaxsbl import meeg
from tests import reference

mne.set_log_level("error")
NOISE, LOCATIONS, ACTIVE = 2e-14, 150, [20, 110]


@pytest.fixture(scope="module")
def helmet():
    """A CTF helmet's info, a free forward model on scattered dipoles, and white noise."""
    rng = np.random.default_rng(0)
    canonical = mne.channels.read_meg_canonical_info("ctf275")
    info = mne.pick_info(canonical, range(0, 274, 4))
    info["dev_head_t"] = mne.Transform("meg", "head")
    info = mne.EvokedArray(np.zeros((69, 8)), info).resample(600).info
    places = gaussian(rng, (LOCATIONS, 3)) * [1, 1, 0] + [0, 0, 1]
    places *= rng.uniform(0.05, 0.08, (LOCATIONS, 1)) / np.linalg.norm(
        places, axis=1, keepdims=True
    )
    normals = np.cross(places, gaussian(rng, places.shape))
    parts = [
        mne.setup_volume_source_space(pos={"rr": places[i : i + 50], "nn": normals[i : i + 50]})
        for i in range(0, LOCATIONS, 50)
    ]
    sphere = mne.make_sphere_model((0, 0, 0), None)
    forward = mne.make_forward_solution(info, None, parts[0] + parts[1] + parts[2], sphere)
    return info, forward, mne.Covariance(NOISE**2 * np.eye(69), info.ch_names, [], [], 10_000)


def fixed(forward):
    return mne.convert_forward_solution(forward, surf_ori=True, force_fixed=True)


def as_kind(forward, kind):
    """The forward model with its first two spaces relabelled as hemispheres."""
    forward = forward.copy()
    for space, side in zip(forward["src"], ("LEFT", "RIGHT"), strict=False):
        space.update(type="surf", id=getattr(FIFF, f"FIFFV_MNE_SURF_{side}_HEMI"), patch_inds=None)
    if kind == "surface":
        kept = mne.MixedSourceEstimate(
            np.ones((100, 1)), [np.arange(50)] * 2 + [np.arange(0)], 0, 1
        )
        forward = mne.forward.restrict_forward_to_stc(forward, kept)
        del forward["src"][2]
    return forward


def respond(rng, helmet, correlation=0.0, samples=60, active=ACTIVE):
    """An evoked response to two dipoles of 20 nA·m, and their time courses."""
    info, forward, _ = helmet
    courses = 2e-8 * correlated(rng, 2, samples, correlation)
    data = fixed(forward)["sol"]["data"][:, active] @ courses + NOISE * gaussian(rng, (69, samples))
    return mne.EvokedArray(data, info, tmin=-0.01), courses


def test_fixed_orientations_agree_with_mne_at_no_higher_cost(rng, helmet):
    _, forward, noise_cov = helmet
    arguments = respond(rng, helmet)[0], fixed(forward), noise_cov, 2.0
    options = {"loose": 0, "return_residual": True}
    theirs, their_residual = mne.inverse_sparse.gamma_map(*arguments, **options)
    ours, residual, fit = meeg.gamma_map(*arguments, **options, return_fit=True)
    assert type(ours) is type(theirs)
    assert_allclose(ours.times, theirs.times)
    assert_allclose(residual.data, their_residual.data, atol=0.01 * NOISE)
    courses = np.zeros((2, LOCATIONS, 60))
    for course, stc in zip(courses, (ours, theirs), strict=True):
        course[np.concatenate([v + 50 * i for i, v in enumerate(stc.vertices)])] = stc.data
    assert_allclose(*courses, atol=1e-3 * np.abs(theirs.data).max())

    # MNE does not return its γ, but its estimate is γ times the filtered residual.
    gain, data = arguments[1]["sol"]["data"] / NOISE, arguments[0].data / NOISE
    filtered = gain.T @ their_residual.data / NOISE / 2.0
    gamma = np.linalg.norm(courses[1], axis=1) / np.linalg.norm(filtered, axis=1)
    assert (
        reference.cost(gain, data, fit.gamma, 2.0) < reference.cost(gain, data, gamma, 2.0) + 1e-4
    )


@pytest.mark.parametrize("kind", ["discrete", "surface", "mixed"])
@pytest.mark.parametrize("pick_ori", [None, "vector"])
def test_every_source_space_gives_mnes_type_in_ampere_metres(rng, helmet, kind, pick_ori):
    evoked, courses = respond(rng, helmet, active=[20, 70])
    forward = helmet[1] if kind == "discrete" else as_kind(helmet[1], kind)
    ours = meeg.gamma_map(evoked, forward, helmet[2], pick_ori=pick_ori)
    theirs = mne.inverse_sparse.gamma_map(
        evoked, forward, helmet[2], 9.0, pick_ori=pick_ori, tol=0.1
    )
    assert type(ours) is type(theirs)
    assert [vertices.tolist() for vertices in ours.vertices[:2]] == [[20], [20]]
    normals = fixed(helmet[1])["source_nn"][[20, 70], :, None]
    assert_allclose(ours.data, normals * courses[:, None] if pick_ori else abs(courses), atol=5e-9)


@pytest.mark.parametrize("options", [{"loose": 0}, {"loose": 0.2}, {"xyz_same_gamma": False}])
def test_dipoles(rng, helmet, options):
    evoked, courses = respond(rng, helmet)
    dipoles = meeg.gamma_map(evoked, *helmet[1:], return_as_dipoles=True, **options)
    if not options.get("xyz_same_gamma", True):
        # This model takes a source's components to be independent, which they are not. What that
        # leaves of the source may go to a neighbour.
        dipoles, leftovers = ([x for x in dipoles if (x.gof.mean() > 1) == big] for big in (1, 0))
        assert len(leftovers) <= 1
    assert_allclose([dipole.pos[0] for dipole in dipoles], helmet[1]["source_rr"][ACTIVE])
    for dipole, normal, course in zip(
        dipoles, fixed(helmet[1])["source_nn"][ACTIVE], courses, strict=True
    ):
        assert_allclose(
            dipole.amplitude * (dipole.ori @ normal), course, atol=0.4 * abs(course).max()
        )
    assert 70 < np.median(dipoles[0].gof + dipoles[1].gof) <= 100


def test_channel_order_and_bad_channels_change_nothing_and_inputs_stay(rng, helmet):
    evoked, (_, forward, noise_cov) = respond(rng, helmet)[0], helmet
    names = evoked.ch_names
    expected = meeg.gamma_map(evoked.copy().drop_channels(names[3:5]), forward, noise_cov)

    def shuffled():
        return rng.permutation(names).tolist()

    evoked.data[3], evoked.info["bads"] = np.nan, [names[3]]
    noise_cov = mne.pick_channels_cov(noise_cov, shuffled(), ordered=True)
    noise_cov["bads"] = [names[4]]
    inputs = (
        evoked.reorder_channels(shuffled()),
        mne.pick_channels_forward(forward, shuffled(), ordered=True),
        noise_cov,
    )
    before = [evoked.data.copy(), inputs[1]["sol"]["data"].copy(), noise_cov.data.copy()]
    assert_allclose(meeg.gamma_map(*inputs).data, expected.data, atol=1e-11)
    for copy, array in zip(
        before, (evoked.data, inputs[1]["sol"]["data"], noise_cov.data), strict=True
    ):
        assert_array_equal(array, copy)


def test_rank_reduced_data(rng, helmet):
    evoked, courses = respond(rng, helmet)
    basis = np.linalg.qr(gaussian(rng, (69, 67)))[0]
    evoked.data = basis @ basis.T @ evoked.data
    noise_cov = mne.Covariance(NOISE**2 * basis @ basis.T, evoked.ch_names, [], [], 10_000)
    error = meeg.gamma_map(evoked, helmet[1], noise_cov).data - abs(courses)
    assert np.linalg.norm(error) < 0.12 * np.linalg.norm(courses)


def test_mismatches_are_named(rng, helmet):
    evoked, (_, forward, noise_cov) = respond(rng, helmet)[0], helmet
    fewer = mne.pick_channels_cov(noise_cov, exclude=evoked.ch_names[3:5])
    with pytest.warns(UserWarning, match=f"noise_cov lacks {evoked.ch_names[3]}"):
        meeg.gamma_map(evoked, forward, fewer)
    with pytest.raises(ValueError, match="forward lacks other"):
        meeg.gamma_map(
            evoked.copy().rename_channels(lambda name: "other" + name[:5]), forward, noise_cov
        )
    for option in ({"alpha": -1}, {"pick_ori": "normal"}, {"gammas": np.ones(3)}, {"loose": 2}):
        with pytest.raises(ValueError, match=next(iter(option))):
            meeg.gamma_map(evoked, forward, noise_cov, **option)
    with pytest.raises(ValueError, match="gammas must not contain NaN"):
        meeg.gamma_map(evoked, forward, noise_cov, gammas=np.full(3 * LOCATIONS, np.nan))
    for channel in evoked.info["chs"]:
        channel["coil_type"] += 3 << 16
    with pytest.raises(ValueError, match="compensation grade 3"):
        meeg.gamma_map(evoked, forward, noise_cov)


def test_low_passed_noise_gives_an_empty_estimate(rng, helmet, figure):
    info, forward, noise_cov = helmet
    noise = sosfiltfilt(butter(6, 40, fs=600, output="sos"), gaussian(rng, (69, 100 * 180)))
    trials = np.split(NOISE * noise / noise.std(), 300, axis=1)[1::3]
    estimates = [meeg.gamma_map(mne.EvokedArray(x, info), forward, noise_cov) for x in trials]
    empty = [estimate.data.shape == (0, 60) for estimate in estimates]
    assert figure("empty", np.mean(empty)) >= 0.95


def test_a_weak_source_survives_beside_a_strong_slow_one(rng, helmet):
    info, forward, noise_cov = helmet
    courses = [1e-6 * np.hanning(60), 6e-9 * gaussian(rng, 60)]
    data = fixed(forward)["sol"]["data"][:, ACTIVE] @ courses + NOISE * gaussian(rng, (69, 60))
    estimate = meeg.gamma_map(mne.EvokedArray(data, info), forward, noise_cov)
    assert [vertices.tolist() for vertices in estimate.vertices] == [[20], [], [10]]


def test_lcmv_keeps_correlated_sources_only_on_the_rvm_covariance(rng, helmet, figure):
    info, forward, noise_cov = helmet
    evoked, courses = respond(rng, helmet, 0.99, 3000)
    raw = mne.io.RawArray(evoked.data, info)
    epochs = mne.make_fixed_length_epochs(raw, 0.5, preload=True)
    model = meeg.rvm_covariance(evoked, forward, noise_cov)
    for other in (raw, epochs):
        assert_allclose(
            meeg.rvm_covariance(other, forward, noise_cov).data,
            model.data,
            atol=0.01 * model.data.max(),
        )

    def recovered(covariance):
        filters = mne.beamformer.make_lcmv(
            info,
            forward,
            covariance,
            0.0,
            noise_cov,
            pick_ori="vector",
            weight_norm=None,
            reduce_rank=True,
        )
        moments = mne.beamformer.apply_lcmv(evoked, filters).data
        along = np.einsum("lk,lkt->lt", fixed(forward)["source_nn"][ACTIVE], moments[ACTIVE])
        return np.linalg.norm(along - courses) / np.linalg.norm(courses), np.sum(
            moments**2, axis=(1, 2)
        )

    error, power = recovered(model)
    assert figure("error on the RVM covariance", error) < 0.1
    assert sorted(np.argsort(power)[-2:]) == ACTIVE
    assert figure("on the sample covariance", recovered(mne.compute_raw_covariance(raw))[0]) > 0.5


def test_bad_spans_are_skipped_and_epochs_are_not_dropped_from_the_input(rng, helmet):
    info, forward, noise_cov = helmet
    data = respond(rng, helmet, samples=720)[0].data
    kept = mne.io.RawArray(np.delete(data, slice(240, 480), axis=1), info)
    data[:, 250:470] = np.nan
    raw = mne.io.RawArray(data, info, first_samp=1000)
    raw.set_annotations(mne.Annotations(245 / 600, 230 / 600, "BAD_ACQ_SKIP"))
    epochs = mne.make_fixed_length_epochs(raw, 0.2)
    expected = meeg.rvm_covariance(kept, forward, noise_cov).data
    for inst in (raw, epochs):
        assert_allclose(
            meeg.rvm_covariance(inst, forward, noise_cov).data, expected, atol=0.01 * expected.max()
        )
    assert len(epochs.events) == 6


@pytest.mark.parametrize("cause", ["complex", "masked"])
def test_imaginary_parts_and_masks_are_never_dropped(rng, helmet, cause):
    def spoil(values):
        return (
            values + 1j * values if cause == "complex" else np.ma.masked_equal(values, values.max())
        )

    info, forward, noise_cov = helmet
    evoked = respond(rng, helmet, samples=240)[0]
    data = spoil(evoked.data)
    spoilt = mne.EvokedArray(data, info)
    # EpochsArray itself discards a mask.
    epochs = [mne.EpochsArray(data[None], info)] if cause == "complex" else []
    for inst in (spoilt, mne.io.RawArray(data, info), *epochs):
        with pytest.raises(ValueError, match=f"the data .* {cause}"):
            meeg.rvm_covariance(inst, forward, noise_cov)
    with pytest.raises(ValueError, match=f"the data .* {cause}"):
        meeg.gamma_map(spoilt, forward, noise_cov)
    with pytest.raises(ValueError, match=f"gammas .* {cause}"):
        meeg.gamma_map(evoked, forward, noise_cov, gammas=spoil(np.ones(3 * LOCATIONS)))
    noise_cov = mne.Covariance(spoil(noise_cov.data), info.ch_names, [], [], 10_000)
    with pytest.raises(ValueError, match=f"noise_cov .* {cause}"):
        meeg.gamma_map(evoked, forward, noise_cov)


def distances(dipoles):
    """From each reference dipole to the nearest of the five strongest, in mm."""
    strongest = sorted(dipoles, key=lambda dipole: -np.sum(dipole.amplitude**2))[:5]
    places = 1e3 * np.array([dipole.pos[0] for dipole in strongest])
    return np.linalg.norm(places[:, None] - AUDITORY_DIPOLES, axis=-1).min(axis=0)


def test_the_real_auditory_response(recordings, figure):
    evoked, forward, noise_cov = auditory(recordings)
    response, baseline = (
        meeg.gamma_map(evoked.copy().crop(*window), forward, noise_cov, return_as_dipoles=True)
        for window in ((0.05, 0.15), (-0.1, 0))
    )
    assert figure("mm from the references", distances(response)).max() < 20
    assert not baseline


def test_lcmv_on_the_real_recording_with_its_projectors(recordings, figure, tmp_path):
    evoked, forward, noise_cov = auditory(recordings, spacing=15.0)
    evoked.pick("meg").crop(0.05, 0.15)
    meeg.rvm_covariance(evoked, forward, noise_cov).save(tmp_path / "model-cov.fif")
    covariance = mne.read_cov(tmp_path / "model-cov.fif")
    assert {proj["desc"] for proj in covariance["projs"]} >= {"PCA-v1", "PCA-v2", "PCA-v3"}
    filters = mne.beamformer.make_lcmv(
        evoked.info, forward, covariance, noise_cov=noise_cov, reduce_rank=True
    )
    power = np.sum(mne.beamformer.apply_lcmv(evoked, filters).crop(0.08, 0.11).data ** 2, axis=1)
    places = 1e3 * forward["source_rr"]
    peaks = [places[np.argmax(power * (side * places[:, 0] > 0))] for side in (-1, 1)]
    errors = np.linalg.norm(np.subtract(peaks, AUDITORY_DIPOLES), axis=1)
    assert figure("mm from the references", errors).max() < 25


@pytest.mark.parametrize("meg", [False, True])
def test_eeg_alone_and_with_meg_in_any_reference(recordings, rng, meg):
    evoked, forward, noise_cov = auditory(recordings, eeg=True, spacing=25.0)
    evoked.crop(-0.1, 0).pick(["meg", "eeg"] if meg else "eeg")
    place, course = forward["nsource"] - 5, 3e-7 * gaussian(rng, 61)
    rows = mne.pick_channels(forward["sol"]["row_names"], evoked.ch_names, ordered=True)
    tangent = np.cross(forward["source_rr"][place] - [0, 0, 0.04], [1, 0, 0])
    field = (
        forward["sol"]["data"][rows, 3 * place : 3 * place + 3] @ tangent / np.linalg.norm(tangent)
    )
    noise = evoked.copy().set_eeg_reference(["EEG 010"])
    evoked.data += np.outer(field, course)
    evoked.data[mne.pick_types(evoked.info, eeg=True)] += 1e-4 * gaussian(rng, 61)
    evoked.set_eeg_reference(["EEG 010"])

    dipoles, residual = meeg.gamma_map(
        evoked, forward, noise_cov, return_as_dipoles=True, return_residual=True
    )
    assert_allclose(residual.get_data("EEG 010"), 0, atol=1e-15)
    for kind in set(residual.get_channel_types()):
        expected = noise.get_data(kind, exclude="bads")
        assert np.linalg.norm(residual.get_data(kind) - expected) < 0.5 * np.linalg.norm(expected)
    strongest = max(dipoles, key=lambda dipole: dipole.amplitude.max())
    assert_allclose(strongest.pos[0], forward["source_rr"][place])
    assert_allclose(strongest.amplitude, abs(course), atol=0.15 * abs(course).max())


def test_without_mne_the_import_says_what_to_install():
    script = "import sys; sys.modules['mne'] = None; import jaxsbl; from jaxsbl import meeg"
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert "pip install mne" in run.stderr
