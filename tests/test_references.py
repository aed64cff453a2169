"""Source imaging of electrodes in any reference, and of data with projectors."""

import mne
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bench.problems import gaussian, generator
from jaxsbl import meeg

mne.set_log_level("error")
MONTAGE = mne.channels.make_standard_montage("biosemi32")
NAMES, NOISE, ACTIVE = MONTAGE.ch_names, 1e-7, [60, 95]
MIXED = ["ecog"] * 16 + ["seeg"] * 16


@pytest.fixture(scope="module")
def forward():
    info = mne.create_info(NAMES, 600.0, "eeg").set_montage(MONTAGE)
    space = mne.setup_volume_source_space(pos=25.0, sphere=(0, 0, 0.04, 0.07), mindist=0)
    return mne.make_forward_solution(info, None, space, mne.make_sphere_model((0, 0, 0.04), 0.095))


def recorded(data, kinds="eeg"):
    return mne.EvokedArray(data.copy(), mne.create_info(NAMES, 600.0, kinds))


def potentials(forward, moments):
    return np.einsum("clk,lkt->ct", forward["sol"]["data"].reshape(32, -1, 3)[:, ACTIVE], moments)


@pytest.fixture(scope="module")
def truth(forward):
    """The moments of two dipoles, their potentials against infinity, and white noise."""
    rng = generator()
    moments = 3e-8 * gaussian(rng, (2, 3, 1)) * gaussian(rng, (2, 1, 60))
    return moments, potentials(forward, moments), NOISE * gaussian(rng, (32, 60))


def white():
    return mne.Covariance(NOISE**2 * np.eye(32), NAMES, [], [], 10_000)


def with_bads(evoked, bads):
    evoked.info["bads"] = bads
    return evoked


def partly_averaged(evoked):
    """With a projector made while twelve channels, which are good now, were marked bad."""
    return with_bads(with_bads(evoked, NAMES[:12]).set_eeg_reference(projection=True), [])


def with_ssp(evoked):
    vector = np.linspace(0, 1, 32)[None] ** 2
    data = {"nrow": 1, "ncol": 32, "row_names": None, "col_names": NAMES}
    return evoked.add_proj(mne.Projection(data=data | {"data": vector / np.linalg.norm(vector)}))


def at_cz(evoked):
    return evoked.set_eeg_reference(["Cz"])


# The channels' types, and what is done to the recording.
REFERENCES = {
    "infinity": ("eeg", lambda x: x),
    "average": ("eeg", lambda x: x.set_eeg_reference()),
    "one electrode": ("eeg", at_cz),
    "linked": ("eeg", lambda x: x.set_eeg_reference(["T7", "T8"])),
    "three electrodes": ("eeg", lambda x: x.set_eeg_reference(["T7", "T8", "Oz"])),
    "absent": ("eeg", lambda x: at_cz(x).drop_channels("Cz")),
    "bad": ("eeg", lambda x: with_bads(at_cz(x), ["Cz"])),
    "inactive": ("eeg", lambda x: at_cz(x).set_eeg_reference(projection=True)),
    "active": ("eeg", lambda x: x.set_eeg_reference(projection=True).apply_proj()),
    "newly bad": (
        "eeg",
        lambda x: with_bads(x.set_eeg_reference(projection=True).apply_proj(), ["Cz"]),
    ),
    "partial, inactive": ("eeg", lambda x: partly_averaged(at_cz(x))),
    "partial, active": ("eeg", lambda x: partly_averaged(at_cz(x)).apply_proj()),
    "inactive SSP": ("eeg", lambda x: with_ssp(at_cz(x))),
    "SSP after": ("eeg", lambda x: with_ssp(at_cz(x)).apply_proj()),
    "SSP before": ("eeg", lambda x: at_cz(with_ssp(x).apply_proj())),
    "ecog": ("ecog", at_cz),
    "seeg": ("seeg", at_cz),
    "dbs": ("dbs", at_cz),
    "each its own": (
        MIXED,
        lambda x: x.set_eeg_reference(ch_type="ecog").set_eeg_reference(["Cz"], ch_type="seeg"),
    ),
    "joint average": (MIXED, lambda x: x.set_eeg_reference(ch_type=["ecog", "seeg"], joint=True)),
    "joint electrode": (MIXED, lambda x: x.set_eeg_reference(["Cz"], ch_type=["ecog", "seeg"])),
}
# The residual is exact for these. For the others a regression takes a part of the noise with it.
DETERMINED = {"average", "one electrode", "linked", "inactive", "active", "partial, inactive"}
DETERMINED |= {"inactive SSP", "ecog", "seeg", "dbs", "each its own"}


def relative_error(value, expected):
    return np.linalg.norm(value - expected) / np.linalg.norm(expected)


def assert_finds(forward, estimate, moments):
    assert_array_equal(estimate.vertices[0], forward["src"][0]["vertno"][ACTIVE])
    assert relative_error(estimate.data, moments) < 0.1


@pytest.mark.parametrize("name", [*REFERENCES, "REST"])
def test_any_reference_gives_the_sources_and_the_noise_in_that_reference(forward, truth, name):
    rest = "eeg", lambda x: x.set_eeg_reference("REST", forward=forward)
    kinds, transform = REFERENCES.get(name, rest)
    moments, signal, noise = truth
    evoked = transform(recorded(signal + noise, kinds))
    before = evoked.copy()
    estimate, residual = meeg.gamma_map(
        evoked, forward, white(), pick_ori="vector", return_residual=True
    )
    assert_finds(forward, estimate, moments)
    unexplained = signal + noise - potentials(forward, estimate.data)
    expected = transform(recorded(unexplained, kinds)).get_data(residual.ch_names)
    assert relative_error(residual.data, expected) < (1e-4 if name in DETERMINED else 0.55)
    assert 0.8 * NOISE < residual.data.std() < 1.6 * NOISE
    assert_array_equal(evoked.data, before.data)
    assert evoked.info["projs"] == before.info["projs"] == residual.info["projs"]


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("average", NAMES),
        ("active", NAMES),
        ("one electrode", ["Cz"]),
        ("linked", ["T7", "T8"]),
        ("partial, active", NAMES[12:]),
        ("SSP before", ["Cz"]),
        ("each its own", NAMES[:16]),
        ("joint average", NAMES),
    ],
)
def test_the_reference_is_zero_in_the_residual_of_a_short_window(forward, truth, name, channels):
    kinds, transform = REFERENCES[name]
    evoked = transform(recorded(sum(truth[1:])[:, :10], kinds))
    evoked.data = evoked.data.astype(np.float32).astype(float)
    residual = meeg.gamma_map(evoked, forward, white(), return_residual=True)[1]
    assert_allclose(residual.get_data(channels).mean(axis=0), 0, atol=1e-6 * NOISE)
    assert 0.5 * NOISE < residual.data.std() < 1.6 * NOISE


@pytest.mark.parametrize("name", ["average", "one electrode", "linked", "partial, active"])
@pytest.mark.parametrize("form", ["full", "diagonal", "square diagonal"])
def test_the_noise_covariance_may_be_in_any_reference(rng, forward, truth, name, form):
    root = REFERENCES[name][1](recorded(NOISE * np.eye(32)))
    matrix = root.data @ root.data.T
    forms = {"full": matrix, "diagonal": np.diag(matrix), "square diagonal": matrix * np.eye(32)}
    noise_cov = mne.Covariance(forms[form].copy(), NAMES, [], root.info["projs"], 10_000)
    # A long window makes even a small error in the noise's model significant.
    moments, signal = np.tile(truth[0], 50), np.tile(truth[1], 50)
    evoked = at_cz(recorded(signal + NOISE * gaussian(rng, signal.shape)))
    assert_finds(forward, meeg.gamma_map(evoked, forward, noise_cov, pick_ori="vector"), moments)
    assert_array_equal(noise_cov.data, forms[form])


@pytest.mark.filterwarnings("ignore:The largest eigenvalue")
@pytest.mark.parametrize("rank", ["info", "full", {"eeg": 32}])
def test_a_given_rank_does_not_let_the_reference_in(forward, truth, rank):
    evoked = at_cz(recorded(sum(truth[1:])))
    estimate = meeg.gamma_map(evoked, forward, white(), pick_ori="vector", rank=rank)
    assert_finds(forward, estimate, truth[0])


def test_dipoles_fit_equally_well_in_any_reference(forward, truth):
    fits = [
        sum(dipole.gof for dipole in meeg.gamma_map(x, forward, white(), return_as_dipoles=True))
        for x in (recorded(sum(truth[1:])), at_cz(recorded(sum(truth[1:]), "ecog")))
    ]
    assert_allclose(*fits, atol=0.01)
    signal, noise = (part - part.mean(axis=0) for part in truth[1:])
    expected = 100 * (1 - np.sum(noise**2, axis=0) / np.sum((signal + noise) ** 2, axis=0))
    assert np.median(abs(fits[0] - expected)) < 0.5


@pytest.mark.parametrize("name", ["one electrode", "ecog", "SSP before", "each its own"])
def test_the_rvm_covariance_serves_lcmv_in_any_reference(forward, truth, name):
    kinds, transform = REFERENCES[name]
    moments, signal, noise = truth
    evoked = transform(recorded(np.tile(signal + noise, 4), kinds))
    raw = mne.io.RawArray(evoked.data, evoked.info)
    epochs = mne.make_fixed_length_epochs(raw, 0.1)
    covariances = [meeg.rvm_covariance(x, forward, white()) for x in (evoked, epochs, raw)]
    evoked.set_eeg_reference(projection=True, ch_type=sorted(set(evoked.get_channel_types())))
    for covariance in covariances:
        filters = mne.beamformer.make_lcmv(
            evoked.info, forward, covariance, 0.0, white(), pick_ori="vector", weight_norm=None
        )
        found = mne.beamformer.apply_lcmv(evoked, filters).data[ACTIVE, :, :60]
        assert relative_error(found, moments) < 0.15


@pytest.mark.parametrize("function", [meeg.gamma_map, meeg.rvm_covariance])
def test_derivations_are_refused(forward, truth, function):
    evoked = recorded(truth[1]).set_montage(MONTAGE)
    for cause, derived in (
        ("bipolar", mne.set_bipolar_reference(evoked, NAMES[::2], NAMES[1::2])),
        ("bipolar", mne.set_bipolar_reference(evoked, "Cz", "Fz").rename_channels({"Cz-Fz": "Cz"})),
        ("CSD", mne.preprocessing.compute_current_source_density(evoked)),
    ):
        with pytest.raises(ValueError, match=f"is a {cause} channel"):
            function(derived, forward, white())


def test_an_electrode_alone_of_its_type_is_left_out(forward, truth):
    evoked = recorded(sum(truth[1:]), ["eeg"] * 31 + ["dbs"]).set_eeg_reference()
    with pytest.warns(UserWarning, match="Cz is the only dbs electrode"):
        estimate = meeg.gamma_map(evoked, forward, white(), pick_ori="vector")
    assert_finds(forward, estimate, truth[0])
