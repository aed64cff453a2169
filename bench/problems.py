"""The seeded problems that the benchmarks and the tests share, in double-precision NumPy."""

import os

import numpy as np
from scipy.fft import idct
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

SEED = int(os.environ.get("JAXSBL_SEED", 0))
TABLE_1_ANGLES = np.array([-42.6, -16.1, 34.9, 62.3])
TABLE_1_POWERS = np.array([6.16, 14.19, 7.53, 1.97])
TABLE_1_NOISE = TABLE_1_POWERS.sum()
GRID = np.arange(-90.0, 90.0)


def generator(offset=0):
    """Random numbers that change with the environment's JAXSBL_SEED."""
    return np.random.default_rng(SEED + offset)


def gaussian(rng, shape, complex_=False):
    """Independent Gaussian entries of unit variance."""
    if complex_:
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)
    return rng.standard_normal(shape)


def correlated(rng, sources, snapshots, correlation, complex_=False):
    """Time courses of unit power, every pair with the same correlation."""
    shared = gaussian(rng, (1, snapshots), complex_)
    own = gaussian(rng, (sources, snapshots), complex_)
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own


def add_noise(rng, signal, snr):
    """The signal plus white noise ``snr`` decibels below it, and the noise's variance."""
    noise = np.mean(np.abs(signal) ** 2) / 10 ** (snr / 10)
    return signal + np.sqrt(noise) * gaussian(rng, signal.shape, np.iscomplexobj(signal)), noise


def line_array(sensors, angles):
    """Steering vectors of a half-wavelength line array."""
    return np.exp(1j * np.pi * np.outer(np.arange(sensors), np.sin(np.radians(angles))))


def table_1(rng, correlation=0.0, snapshots=200):
    """Snapshots of the scene in Wipf and Nagarajan's Table 1."""
    sources = np.sqrt(TABLE_1_POWERS)[:, None] * correlated(rng, 4, snapshots, correlation, True)
    noise = np.sqrt(TABLE_1_NOISE) * gaussian(rng, (10, snapshots), True)
    return line_array(10, TABLE_1_ANGLES) @ sources + noise


def sparse(rng, sensors, atoms, active, snapshots, snr, complex_=False):
    """A Gaussian dictionary, data from ``active`` of its atoms, and the noise variance."""
    dictionary = gaussian(rng, (sensors, atoms), complex_)
    support = rng.choice(atoms, active, replace=False)
    signal = dictionary[:, support] @ gaussian(rng, (active, snapshots), complex_)
    return dictionary, *add_noise(rng, signal, snr)


def with_support(rng, sensors, atoms, active, snapshots, snr):
    """A real Gaussian dictionary, its data without noise, a variance for that, and the signal."""
    dictionary, signal = gaussian(rng, (sensors, atoms)), np.zeros((atoms, snapshots))
    signal[rng.choice(atoms, active, replace=False)] = gaussian(rng, (active, snapshots))
    clean = dictionary @ signal
    return dictionary, clean, np.mean(clean**2) / 10 ** (snr / 10), signal


def sensor_levels(rng, sensors):
    """Relative variances of noise, which span 20 dB."""
    return 10 ** rng.uniform(-1, 1, sensors)


def impulses(rng, shape):
    """Factors that make a twentieth of the snapshots, or of the rows of just one, 30 dB louder."""
    axes = (shape[0], 1) if shape[1] == 1 else (1, shape[1])
    return np.where(rng.random(axes) < 0.05, 10**1.5, 1)


def gaussian_kernel(points, width):
    """The dictionary of kernel regression on points of shape (samples, dimensions)."""
    return np.exp(-cdist(points, points, "sqeuclidean") / width**2)


def ar1(size, rho):
    """The correlation matrix of a first-order autoregression, whose ρ may be complex."""
    lags = np.subtract.outer(np.arange(size), np.arange(size))
    return np.where(lags >= 0, rho, np.conj(rho)) ** np.abs(lags)


def with_prior(rng, prior, snr=20.0, sensors=110):
    """A Gaussian problem whose signal has a given covariance, which may be singular.

    Returns the dictionary, the data, the noise variance, the signal, and an oracle's estimate.
    """
    complex_, (used,) = np.iscomplexobj(prior), np.nonzero(np.diag(prior))
    dictionary, signal = gaussian(rng, (sensors, len(prior)), complex_), np.zeros_like(prior[0])
    signal[used] = np.linalg.cholesky(prior[np.ix_(used, used)]) @ gaussian(
        rng, len(used), complex_
    )
    data, noise = add_noise(rng, dictionary @ signal, snr)
    cross = prior @ dictionary.conj().T
    oracle = cross @ np.linalg.solve(dictionary @ cross + noise * np.eye(sensors), data)
    return dictionary, data, noise, signal, oracle


def equal_blocks(rng, rho):
    """`with_prior`, for four of forty blocks of 6 atoms on 70 sensors."""
    return with_prior(rng, np.kron(np.diag(rng.permutation(40) < 4), ar1(6, rho)), sensors=70)


UNEQUAL = [3, 17, 5, 12, 8, 15, 4, 9, 11, 16] * 3


def unequal_blocks(rng, rho=0.0):
    """`with_prior`, for five of thirty blocks of 3 to 17 atoms."""
    is_used = rng.permutation(len(UNEQUAL)) < 5
    blocks = [used * ar1(size, rho) for used, size in zip(is_used, UNEQUAL, strict=True)]
    return with_prior(rng, block_diag(*blocks))


def runs(rng, count=5, shortest=5, longest=15, atoms=300, **options):
    """`with_prior`, for runs of independent atoms at unknown places."""
    lengths = rng.integers(shortest, longest + 1, count)
    gaps = np.sort(rng.choice(atoms - lengths.sum(), count, replace=False))
    variances = np.zeros(atoms)
    for end, length in zip(gaps + np.cumsum(lengths), lengths, strict=True):
        variances[end - length : end] = 1
    return with_prior(rng, np.diag(variances), **options)


def slow_sources(rng, snapshots, active=15, rho=0.95, shape=(110, 300), snr=20.0):
    """Atoms whose amplitudes are AR(1) in time: dictionary, data, noise variance and signal."""
    complex_, root = np.iscomplexobj(rho), np.linalg.cholesky(ar1(snapshots, rho))
    dictionary, signal = gaussian(rng, shape, complex_), np.zeros((shape[1], snapshots), root.dtype)
    courses = gaussian(rng, (active, snapshots), complex_) @ root.T
    signal[rng.choice(shape[1], active, replace=False)] = courses
    return dictionary, *add_noise(rng, dictionary @ signal, snr), signal


def nmse(estimates, signals):
    """The mean of the trials' relative squared errors, in decibels."""
    pairs = zip(estimates, signals, strict=True)
    errors = [np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b) for a, b in pairs]
    return 10 * np.log10(np.mean(np.square(errors)))


def slides(rng, measurements=100, snr=20.0, rho=0.9, size=8, blocks=32, active=5):
    """Prasad, Murthy and Rao's problem: dictionary, data, noise variance and true signal."""
    dictionary = gaussian(rng, (measurements, blocks * size)) / np.sqrt(measurements)
    signal = np.zeros((blocks, size))
    draws = gaussian(rng, (active, size)) @ np.linalg.cholesky(ar1(size, rho)).T
    signal[rng.choice(blocks, active, replace=False)] = draws
    return dictionary, *add_noise(rng, dictionary @ signal.ravel(), snr), signal.ravel()


def ctf_sensors():
    """Positions and normals of the 275 gradiometers of a CTF helmet."""
    import mne

    info = mne.channels.read_meg_canonical_info("ctf275", verbose="error")
    coils = np.array([channel["loc"] for channel in info["chs"]]).reshape(-1, 4, 3)[:, [0, 3]]
    # MNE lists 274. The helmet is symmetric, so the last is the mirror image that has no match.
    mirrored = coils * [-1, 1, 1]
    gaps = np.linalg.norm(mirrored[:, None, 0] - coils[:, 0], axis=-1).min(axis=1)
    return np.concatenate([coils, mirrored[[gaps.argmax()]]]).transpose(1, 0, 2)


def sarvas(coil, normal, positions, moments):
    """The field along ``normal`` of dipoles in a conducting sphere at the origin (Sarvas 1987)."""
    offsets = coil - positions
    a, r = np.linalg.norm(offsets, axis=1), np.linalg.norm(coil)
    along = offsets @ coil / a
    f = a * (r * a + r**2 - positions @ coil)
    slope = (a**2 / r + along + 2 * a + 2 * r) * (coil @ normal)
    slope -= (a + 2 * r + along) * (positions @ normal)
    torque = np.cross(moments, positions)
    return (f * (torque @ normal) - (torque @ coil) * slope) / f**2


def lead_fields(rng, atoms):
    """Unit-norm fields of random dipoles in a spherical head, on 5 cm axial gradiometers."""
    outward = gaussian(rng, (atoms, 3))
    outward[:, 2] = np.abs(outward[:, 2])
    radii = np.cbrt(rng.uniform(0.02**3, 0.08**3, atoms))
    dipoles = (
        outward * (radii / np.linalg.norm(outward, axis=1))[:, None],
        gaussian(rng, (atoms, 3)),
    )
    fields = np.array(
        [
            sarvas(coil, normal, *dipoles) - sarvas(coil + 0.05 * normal, normal, *dipoles)
            for coil, normal in zip(*ctf_sensors(), strict=True)
        ]
    )
    return fields / np.linalg.norm(fields, axis=0)


def meg_data(rng, dictionary):
    """200 snapshots of 5 sources correlated at 0.9, at 10 dB, and the noise variance."""
    support = rng.choice(dictionary.shape[1], 5, replace=False)
    return add_noise(rng, dictionary[:, support] @ correlated(rng, 5, 200, 0.9), 10.0)


def ecg_problems(recording):
    """Gaussian dictionaries and measurements of the first twelve windows of lead 0, and those."""
    windows = recording["ecg_mV"][: 12 * 256, 0].reshape(12, 256)
    windows = windows - windows.mean(axis=1, keepdims=True)
    dictionaries = gaussian(generator(), (12, 128, 256)) / np.sqrt(128)
    return dictionaries, np.einsum("wsa,wa->ws", dictionaries, windows), windows


def ecg_basis():
    """Cosines for an ECG's slow waves and mains hum, and then a narrow pulse at each sample."""
    pulses = gaussian_kernel(np.arange(256.0)[:, None], 2.0)
    return np.hstack([idct(np.eye(256), norm="ortho", axis=0), pulses])


MICROPHONES = 0.02285 * np.array([[1, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0]])
TALKERS = [180, 225, 270]


def delayed(waveform, sample_rate, positions, azimuth, elevation=0.0, speed=343.0):
    """A plane wave at each sensor: the nearer to the source, the earlier it arrives."""
    a, e = np.radians([azimuth, elevation])
    leads = positions @ [np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)] / speed
    frequencies = np.fft.rfftfreq(len(waveform), 1 / sample_rate)
    return np.fft.irfft(np.fft.rfft(waveform) * np.exp(2j * np.pi * np.outer(leads, frequencies)))
