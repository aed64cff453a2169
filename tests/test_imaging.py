"""The default of `meeg.gamma_map`, on covariances, channels and sources that are not ideal."""

import mne
import numpy as np
import pytest
from mne.io.constants import FIFF
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import butter, sosfiltfilt
from scipy.spatial.distance import cdist

from bench.localization import unit
from bench.problems import gaussian
from bench.recordings import AUDITORY_DIPOLES, auditory, lead_fields
from jaxsbl import meeg
from jaxsbl.meeg.fields import LeadFields
from jaxsbl.meeg.model import head_model

mne.set_log_level("error")
CENTRE, NOISE, SAMPLES = np.array([0, 0, 0.04]), 2e-7, 60
TRUTH = np.array([[-0.0472, 0.0031, 0.0667], [0.0421, 0.0188, 0.0769]])


class Cap:
    """64 electrodes over an 8 mm grid, and two dipoles between its vertices."""

    def __init__(self):
        montage = mne.channels.make_standard_montage("biosemi64")
        self.info = mne.create_info(montage.ch_names, 600.0, "eeg").set_montage(montage)
        self.head = mne.make_sphere_model(CENTRE, 0.095)
        self.forward = self.forward_on(
            mne.setup_volume_source_space(pos=8.0, sphere=(*CENTRE, 0.068), mindist=0, exclude=10)
        )
        self.fields = lead_fields(self.info, TRUTH, self.head)
        self.gain = (self.fields @ [0, 0.6, 0.8]).T
        self.white = self.covariance(NOISE**2 * np.eye(64))

    def forward_on(self, space):
        return mne.make_forward_solution(self.info, None, space, self.head)

    def covariance(self, matrix, nfree=10_000):
        return mne.Covariance(matrix, self.info.ch_names, [], [], nfree)

    def response(self, rng, samples=SAMPLES):
        courses = 3e-8 * gaussian(rng, (2, samples))
        return self.gain @ courses + NOISE * gaussian(rng, (64, samples))

    def image(self, data, noise_cov, **options):
        evoked = mne.EvokedArray(data, self.info)
        return meeg.gamma_map(evoked, self.forward, noise_cov, return_as_dipoles=True, **options)


@pytest.fixture(scope="module")
def cap():
    return Cap()


def errors(dipoles, truth=TRUTH):
    """From each true position to the nearest dipole, in mm."""
    return 1e3 * cdist(truth, [dipole.pos[0] for dipole in dipoles]).min(axis=1)


def assert_found(dipoles, millimetres=2):
    assert len(dipoles) == 2
    assert errors(dipoles).max() < millimetres


def test_interpolated_lead_fields_and_their_slopes_are_mnes(cap):
    interpolated = LeadFields(head_model(cap.info, cap.forward, None, 1.0))
    fields = interpolated.at(cdist(TRUTH, cap.forward["source_rr"]).argmin(axis=1), TRUTH).mT
    assert_allclose(fields[:, 0], cap.fields, atol=1e-3 * abs(cap.fields).max())
    ends = [lead_fields(cap.info, TRUTH + np.array([0, y, 0]), cap.head) for y in (-5e-4, 5e-4)]
    slopes = (ends[1] - ends[0]) / 1e-3
    assert_allclose(fields[:, 2], slopes, atol=1e-2 * abs(slopes).max())


def test_the_scale_of_the_covariance_is_learned(rng, cap):
    data = cap.response(rng)
    expected = cap.image(data, cap.white)
    assert_found(expected)
    for scale in (1e-3, 4):
        dipoles, fit = cap.image(data, cap.covariance(scale * cap.white.data), return_fit=True)
        assert_allclose(fit.noise, 1 / scale, rtol=0.08)
        assert_allclose([x.amplitude for x in dipoles], [x.amplitude for x in expected], rtol=1e-3)
        assert_array_equal(
            np.flatnonzero(fit.gamma),
            np.sort(cdist(TRUTH, cap.forward["source_rr"]).argmin(axis=1)),
        )


def test_each_sensor_type_has_its_own_level(rng, cap):
    info = mne.create_info(cap.info.ch_names, 600.0, ["eeg", "ecog"] * 32)
    data = cap.response(rng)
    data[1::2] += 3 * NOISE * gaussian(rng, (32, SAMPLES))
    dipoles, fit = meeg.gamma_map(
        mne.EvokedArray(data, info), cap.forward, cap.white, return_as_dipoles=True, return_fit=True
    )
    assert_found(dipoles, 3)
    assert_allclose(fit.noise, [1, 10], rtol=0.12)


def test_without_a_covariance_each_channels_noise_is_learned(rng, cap):
    added = NOISE * rng.uniform(0, 3, 64)
    data = cap.response(rng) + added[:, None] * gaussian(rng, (64, SAMPLES))
    dipoles, fit = cap.image(data, None, return_fit=True)
    assert_found(dipoles, 3)
    assert np.median(abs(np.log(fit.noise / (NOISE**2 + added**2)))) < 0.25
    with pytest.raises(ValueError, match="alpha is a multiple of noise_cov"):
        cap.image(data, None, alpha=1.0)


@pytest.mark.parametrize("has_covariance", [True, False])
@pytest.mark.parametrize("fault", ["noisy", "flat"])
def test_bad_channels_are_named_and_set_aside(rng, cap, fault, has_covariance):
    data, rows = cap.response(rng), [12, 49]
    data[rows] = (data[rows] + 20 * NOISE * gaussian(rng, (2, SAMPLES))) * (fault == "noisy")
    with pytest.warns(UserWarning, match=r"set aside: C3, C4\.") as caught:
        assert_found(cap.image(data, cap.white if has_covariance else None))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:these channels")
@pytest.mark.parametrize("kind", ["blink", "rough", "dipolar blink"])
def test_an_artefact_displaces_no_source(rng, cap, kind):
    electrodes = np.array([channel["loc"][:3] for channel in cap.info["chs"]])
    to_eyes = cdist(electrodes, [[-0.03, 0.09, 0.01], [0.03, 0.09, 0.01]])
    pattern = {
        "blink": np.exp(-to_eyes.min(axis=1) / 0.04),
        "rough": gaussian(rng, 64),
        "dipolar blink": np.sum(to_eyes**-2, axis=1),
    }[kind]
    data = cap.response(rng)
    dipoles = cap.image(data + 1e-4 * np.outer(pattern / pattern.max(), np.hanning(60)), cap.white)
    if kind == "dipolar blink":
        # A dipole behind the forehead explains this one, so it is reported too.
        assert_found([dipole for dipole in dipoles if dipole.pos[0, 1] < 0.05], 5)
        return
    assert_found(dipoles)
    for dipole, clean in zip(dipoles, cap.image(data, cap.white), strict=True):
        assert np.linalg.norm(dipole.amplitude - clean.amplitude) < 0.3 * np.linalg.norm(
            clean.amplitude
        )


@pytest.mark.parametrize("known_from", ["covariance", "data"])
def test_components_removed_without_a_projector(rng, cap, known_from):
    kept = np.linalg.qr(gaussian(rng, (64, 56)))[0]
    projector = kept @ kept.T
    rounded = cap.covariance((NOISE**2 * projector).astype(np.float32).astype(float))
    samples, noise_cov = (40, rounded) if known_from == "covariance" else (120, cap.white)
    dipoles, fit = cap.image(projector @ cap.response(rng, samples), noise_cov, return_fit=True)
    assert_found(dipoles)
    assert_allclose(fit.noise, 1, rtol=0.1)


def test_a_low_rank_that_is_not_spatial_removes_nothing(rng, cap):
    noiseless = cap.gain @ (3e-8 * gaussian(rng, (2, 120)))
    assert_found(cap.image(noiseless, cap.white), 0.1)
    resampled = mne.filter.resample(cap.response(rng, 45), up=4, npad=0)
    assert_found(cap.image(resampled, cap.white))
    assert cap.image(0 * noiseless, cap.white) == cap.image(0 * noiseless, None) == []


def test_a_short_baseline_of_coloured_noise_seldom_gives_a_source(rng, cap, figure):
    background = cap.forward["sol"]["data"][:, rng.choice(3 * cap.forward["nsource"], 60)]
    root = np.hstack([1e-8 * background, NOISE * np.eye(64)])
    counts = []
    for _ in range(20):
        data, baseline = np.split(root @ gaussian(rng, (124, SAMPLES + 120)), [SAMPLES], axis=1)
        counts.append(len(cap.image(data, cap.covariance(baseline @ baseline.T / 120, 120))))
    assert figure("trials with a source", np.count_nonzero(counts)) <= 1


def test_the_confidence_limits_hold_the_truth_as_often_as_they_claim(rng, cap, figure):
    """The noise is low-passed and the sources are slow, so samples are far from independent."""
    courses = 6e-8 * np.array([np.hanning(SAMPLES), np.sin(np.arange(SAMPLES) / 6.5)])
    moment, peaks, held = np.array([0, 0.6, 0.8]), abs(courses).argmax(axis=1), []
    for _ in range(16):
        noise = sosfiltfilt(butter(4, 40, fs=600, output="sos"), gaussian(rng, (64, 3 * SAMPLES)))
        noise = NOISE * noise[:, SAMPLES : 2 * SAMPLES] / noise.std()
        dipoles = cap.image(cap.gain @ courses + noise, cap.white)
        for truth, course, peak in zip(TRUTH, courses, peaks, strict=True):
            dipole = min(dipoles, key=lambda x, truth=truth: np.linalg.norm(x.pos[0] - truth))
            along = dipole.ori[peak]
            trans = unit(np.cross(truth - CENTRE, along))
            shift, excess = (
                dipole.pos[0] - truth,
                along * dipole.amplitude[peak] - moment * course[peak],
            )
            parts = {"long": shift @ along, "trans": shift @ trans, "qlong": excess @ along}
            parts |= {"depth": shift @ np.cross(along, trans), "qtrans": excess @ trans}
            held.append([abs(part) / dipole.conf[name][peak] for name, part in parts.items()])
    assert 0.9 < figure("held", np.mean(np.less(held, 1))) < 0.995
    assert set(dipole.conf) == {"vol", "depth", "long", "trans", "qlong", "qtrans"}


@pytest.mark.parametrize("loose", [0.0, 0.2])
def test_a_source_between_the_vertices_of_a_surface_is_counted_once(rng, cap, loose):
    def sheet(u, v, side):
        """Positions and normals on a folded sheet."""
        height, slope = 0.006 * np.sin(u / 0.008), 0.75 * np.cos(u / 0.008)
        positions = np.stack([side * 0.035 + u, v, 0.075 + height], axis=-1)
        return positions, unit(np.stack([-slope, 0 * u, 1 + 0 * u], axis=-1))

    u, v = (x.ravel() for x in np.meshgrid(*[np.linspace(-0.02, 0.02, 8)] * 2))
    left, right = (
        mne.setup_volume_source_space(pos=dict(zip(("rr", "nn"), sheet(u, v, side), strict=True)))
        for side in (-1, 1)
    )
    forward = cap.forward_on(left + right)
    for space, side in zip(forward["src"], ("LEFT", "RIGHT"), strict=True):
        space.update(type="surf", id=getattr(FIFF, f"FIFFV_MNE_SURF_{side}_HEMI"), patch_inds=None)
    truth, normals = sheet(np.array([0.0112, -0.0055]), np.array([0.0, 0.006]), np.array([-1, 1]))
    gain = np.einsum("pck,pk->cp", lead_fields(cap.info, truth, cap.head), normals)
    data = gain @ (2e-7 * gaussian(rng, (2, SAMPLES))) + NOISE * gaussian(rng, (64, SAMPLES))
    evoked = mne.EvokedArray(data, cap.info)
    dipoles = meeg.gamma_map(evoked, forward, cap.white, loose=loose, return_as_dipoles=True)
    assert len(dipoles) == 2
    assert errors(dipoles, truth).max() < 8


def test_a_deep_source_with_the_time_course_of_a_shallow_one_is_kept(rng, cap):
    truth = CENTRE + np.array([[0, -0.064, 0.016], [0.012, -0.036, 0.016]])
    field = lead_fields(cap.info, truth, cap.head).sum(axis=0) @ [0, 0.6, 0.8]
    data = np.outer(field, 3e-7 * np.hanning(SAMPLES)) + NOISE * gaussian(rng, (64, SAMPLES))
    dipoles = cap.image(data, cap.white)
    assert len(dipoles) == 2
    assert errors(dipoles, truth).max() < 3


def test_sources_that_are_left_out_stay_out(rng, cap):
    is_right = cap.forward["source_rr"][:, 0] > 0
    _, fit = cap.image(cap.response(rng), cap.white, gammas=is_right.repeat(3), return_fit=True)
    assert fit.gamma.any()
    assert not fit.gamma[~is_right].any()


def test_a_matrix_that_is_no_covariance_is_refused(rng, cap):
    for cause, matrix in (("finite", np.full((64, 64), np.nan)), ("semidefinite", -cap.white.data)):
        with pytest.raises(ValueError, match=f"noise_cov must be .*{cause}"):
            cap.image(cap.response(rng), cap.covariance(matrix))


def test_the_real_response_with_a_wrong_covariance_none_or_a_noisy_channel(rng, recordings, figure):
    evoked, forward, noise_cov = auditory(recordings, spacing=10.0)
    evoked.pick("meg").crop(0.05, 0.15)

    def strongest(noise_cov):
        dipoles = meeg.gamma_map(evoked, forward, noise_cov, return_as_dipoles=True)
        assert len(dipoles) <= 10
        assert figure("mm", errors(dipoles, np.divide(AUDITORY_DIPOLES, 1e3))).max() < 20
        return max(dipoles, key=lambda dipole: dipole.amplitude.max()).pos[0]

    strongest(None)
    noise_cov["data"] = noise_cov.data / 4
    clean, row = strongest(noise_cov), evoked.ch_names.index("MEG 0243")
    deviation = 2 * np.sqrt(noise_cov.data[row, row] / evoked.nave)
    evoked.data[row] += 20 * deviation * gaussian(rng, len(evoked.times))
    with pytest.warns(UserWarning, match=r"set aside: MEG 0243\."):
        assert np.linalg.norm(strongest(noise_cov) - clean) < 0.01
