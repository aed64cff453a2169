"""Finding sources that are off the grid, in real noise and with a slightly wrong head model.

The noise is 100 ms of the real recording's baseline, and every method gets that recording's noise
covariance. The peers are told the number of sources, and `meeg.gamma_map` is not.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import mne
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.signal import butter, sosfiltfilt
from scipy.spatial.distance import cdist, pdist

from bench.problems import gaussian, generator
from bench.recordings import auditory, lead_fields
from bench.timing import duration, header, row
from jaxsbl import meeg

CENTRE, SAMPLES = np.array([0, 0, 0.04]), 60
SHALLOW, DEEP = (0.055, 0.072), (0.03, 0.05)
HIT, APART, PATCH_RADIUS = 0.015, 0.03, 0.01


class Scene(NamedTuple):
    count: int = 3
    snr: float = 5
    """In dB, over channels that are each scaled by their noise."""
    radii: tuple = SHALLOW
    correlation: float = 0.0
    is_patch: bool = False


SCENES = {
    "1 source": Scene(1),
    "3 sources": Scene(),
    "5 sources": Scene(5),
    "3 deep": Scene(radii=DEEP),
    "3 correlated at 0.95": Scene(correlation=0.95),
    "3 patches": Scene(is_patch=True),
    "3 at -5 dB": Scene(snr=-5),
    "3 at 20 dB": Scene(snr=20),
}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def draw_positions(rng, scene):
    while True:
        directions = unit(gaussian(rng, (scene.count, 3)))
        positions = CENTRE + directions * rng.uniform(*scene.radii, (scene.count, 1))
        if directions[:, 2].min() > 0 and pdist(positions).min(initial=1) > APART:
            return positions


def draw_courses(rng, scene, rate):
    """Below 40 Hz, and with exactly the scene's correlation."""
    white = gaussian(rng, (scene.count + 1, 3 * SAMPLES))
    slow = sosfiltfilt(butter(4, 40, fs=rate, output="sos"), white)[:, SAMPLES : 2 * SAMPLES]
    shared, *own = np.linalg.qr(slow.T)[0].T
    return np.sqrt(scene.correlation) * shared + np.sqrt(1 - scene.correlation) * np.array(own)


def simulate(rng, scene, baseline, trials):
    """Pairs of an evoked response and the positions of its sources."""
    # The true head is 2.4 mm from the model's, and its skull conducts a quarter better.
    head = mne.make_sphere_model(
        CENTRE + np.array([0.001, -0.002, 0.001]), 0.095, sigmas=(0.33, 1.0, 0.005, 0.33)
    )
    positions = np.array([draw_positions(rng, scene) for _ in range(trials)])
    outward = unit(positions - CENTRE)
    moments = unit(gaussian(rng, positions.shape))
    if "eeg" not in baseline:
        moments = unit(np.cross(outward, moments))
    points = positions[:, :, None]
    if scene.is_patch:
        # A disc that faces along the moment, and is curved as a gyrus is.
        spokes = unit(np.cross(moments[:, :, None], gaussian(rng, (*points.shape[:2], 6, 3))))
        spokes *= PATCH_RADIUS * np.sqrt(rng.uniform(size=(*spokes.shape[:3], 1)))
        spokes = np.concatenate([spokes, -spokes], axis=2)
        points, moments = points + spokes, unit(moments[:, :, None] + spokes / 0.02)
    fields = lead_fields(baseline.info, points.reshape(-1, 3), head)
    fields = np.einsum("pck,pk->pc", fields, moments.reshape(-1, 3))
    fields = fields.reshape(*points.shape[:3], -1).mean(axis=2)

    deviations = baseline.data.std(axis=1, keepdims=True)
    for truth, field in zip(positions, fields, strict=True):
        gains = 1 + 0.02 * gaussian(rng, deviations.shape)
        signal = gains * field.T @ draw_courses(rng, scene, baseline.info["sfreq"])
        start = rng.integers(len(baseline.times) - SAMPLES + 1)
        noise = baseline.data[:, start : start + SAMPLES]
        signal = project(baseline.info, signal)
        signal *= np.linalg.norm(noise / deviations) / np.linalg.norm(signal / deviations)
        data = 10 ** (scene.snr / 20) * signal + noise
        yield mne.EvokedArray(data, baseline.info, nave=baseline.nave), truth


def project(info, data):
    """Apply the projectors that the recording has had."""
    plain = mne.EvokedArray(data, mne.create_info(info.ch_names, 1.0, info.get_channel_types()))
    projs = [mne.Projection(**{**proj, "active": False}) for proj in info["projs"]]
    return plain.add_proj(projs).apply_proj().data


def peaks(positions, power, count):
    """The strongest positions that are not within a hit's distance of a stronger one."""
    found = np.zeros((0, 3))
    for position in positions[np.argsort(-power)[: np.count_nonzero(power)]]:
        if len(found) < count and cdist([position], found).min(initial=1) > HIT:
            found = np.vstack([found, position])
    return found


def peaks_of(estimate, forward, count):
    positions = forward["src"][0]["rr"][estimate.vertices[0]]
    return peaks(positions, np.sum(estimate.data**2, axis=1), count)


def jaxsbl(evoked, forward, noise_cov, _):
    dipoles = meeg.gamma_map(evoked, forward, noise_cov, return_as_dipoles=True)
    dipoles.sort(key=lambda dipole: -dipole.gof.mean())
    return np.reshape([dipole.pos[0] for dipole in dipoles], (-1, 3))


def mixed_norm(evoked, forward, noise_cov, count):
    """Reweighted (irMxNE), which locates better than the convex estimate."""
    options = {"loose": 1, "depth": 0.9, "n_mxne_iter": 5, "tol": 1e-4, "debias": False}
    estimate = mne.inverse_sparse.mixed_norm(evoked, forward, noise_cov, 20, **options)
    return peaks_of(estimate, forward, count)


def trap_music(evoked, forward, noise_cov, count):
    dipoles = mne.beamformer.trap_music(evoked, forward, noise_cov, count)
    return np.array([dipole.pos[0] for dipole in dipoles])


def lcmv(evoked, forward, noise_cov, count):
    moment = evoked.nave * evoked.data @ evoked.data.T / SAMPLES
    # The window has fewer samples than channels, so the noise covariance regularises it.
    moment += mne.pick_channels_cov(noise_cov, evoked.ch_names, ordered=True).data
    data_cov = mne.Covariance(moment, evoked.ch_names, [], evoked.info["projs"], SAMPLES)
    options = {"pick_ori": "max-power", "reduce_rank": "eeg" not in evoked}
    filters = mne.beamformer.make_lcmv(evoked.info, forward, data_cov, 0.05, noise_cov, **options)
    return peaks_of(mne.beamformer.apply_lcmv(evoked, filters), forward, count)


def gamma_map(evoked, forward, noise_cov, count):
    """Stopped after 100 steps, since it takes minutes to converge."""
    estimate = mne.inverse_sparse.gamma_map(
        evoked, forward, noise_cov, 1 / evoked.nave, loose=1, maxit=100
    )
    return peaks_of(estimate, forward, count)


def champagne(evoked, forward, noise_cov, count):
    """The iteration of invertmeeg's Champagne, on whitened lead fields of unit norm."""
    from invert.solvers.bayesian.sbl_core import sbl_iterate

    whitener = mne.cov.compute_whitener(noise_cov, evoked.info, pca=True)[0] * evoked.nave**0.5
    gain = (whitener @ forward["sol"]["data"]).reshape(len(whitener), -1, 3)
    gain /= np.linalg.norm(gain, axis=(0, 2), keepdims=True)
    result = sbl_iterate(gain.reshape(len(gain), -1), whitener @ evoked.data, np.eye(len(gain)))
    power = np.bincount(result.active_set // 3, result.gammas, forward["nsource"])
    return peaks(forward["source_rr"], power, count)


PEERS = {peer.__name__: peer for peer in (mixed_norm, trap_music, lcmv, gamma_map, champagne)}


class Score(NamedTuple):
    hits: float
    """The share of the sources that were found."""
    false: float
    """In a trial."""
    millimetres: float
    """Of the hits."""
    seconds: float


def score(method, trials, forward, noise_cov):
    """Only as many estimates as there are sources can be hits, strongest first."""
    errors, reported, seconds = [], 0, []
    for evoked, truth in trials:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            found = method(evoked, forward, noise_cov, len(truth))
        seconds.append(time.perf_counter() - start)
        distances = cdist(truth, found[: len(truth)])
        matched = distances[linear_sum_assignment(np.minimum(distances, 2 * HIT))]
        errors, reported = [*errors, *matched[matched < HIT]], reported + len(found)
    return Score(
        len(errors) / (len(trials) * len(truth)),
        (reported - len(errors)) / len(trials),
        1e3 * np.mean(errors) if errors else np.nan,
        np.median(seconds),
    )


def problems(trials, kinds=("meg", "eeg"), spacing=10.0):
    """For each row: its name, its trials, the forward model and the noise covariance."""
    evoked, forward, noise_cov = auditory(eeg=True, spacing=spacing)
    for kind in kinds:
        baseline = evoked.copy().pick(kind, exclude="bads").crop(None, 0)
        picked = mne.pick_channels_forward(forward, baseline.ch_names, ordered=True)
        for seed, (name, scene) in enumerate(SCENES.items()):
            drawn = list(simulate(generator(seed), scene, baseline, trials))
            yield f"{kind.upper()}, {name}", drawn, picked, noise_cov


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--kinds", nargs="+", choices=("meg", "eeg"), default=("meg", "eeg"))
    options = parser.parse_args()
    mne.set_log_level("error")
    methods, behind = [jaxsbl, *(PEERS[name] for name in options.peers)], []
    print("Each cell has hits, false sources in a trial, the hits' error, and the median time.")
    header("scene", *(method.__name__ for method in methods))
    misses = []
    for name, *problem in problems(options.trials, options.kinds):
        scores = [score(method, *problem) for method in methods]
        row(name, *(f"{h:.0%}, {f:.1f}, {mm:.1f} mm, {duration(s)}" for h, f, mm, s in scores))
        misses.append([1 - each.hits for each in scores])
        behind += [name] * (misses[-1][0] > min(misses[-1]))
    row("misses in all", *(f"{share:.1%}" for share in np.mean(misses, axis=0)))
    print(f"\nRows in which a peer has more hits: {'; '.join(behind) or 'none'}")


if __name__ == "__main__":
    main()
