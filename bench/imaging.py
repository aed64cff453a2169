"""`meeg.gamma_map` end to end on the real auditory response, and its memory at full scale."""

import argparse

import mne
import numpy as np

from bench.meg import memory
from bench.recordings import auditory
from bench.timing import duration, header, row, timed
from jaxsbl import meeg


def speed(with_mne):
    evoked, forward, noise_cov = auditory()
    evoked.crop(0.05, 0.15)
    calls = [("first call", meeg.gamma_map, 1 / 6), ("warm", meeg.gamma_map, 1 / 6)]
    calls += [
        ("default alpha, first call", meeg.gamma_map, None),
        ("default alpha, warm", meeg.gamma_map, None),
    ]
    calls += [("MNE", mne.inverse_sparse.gamma_map, 1 / 6)] * with_mne
    header("305 x 17,016, alpha = 1/nave", "time", "sources", "the strongest three (mm)")
    for name, function, alpha in calls:
        estimate, seconds = timed(function, evoked, forward, noise_cov, alpha, loose=1)
        strongest = estimate.vertices[0][np.argsort(-np.sum(estimate.data**2, axis=1))[:3]]
        places = np.rint(1e3 * forward["src"][0]["rr"][strongest]).astype(int).tolist()
        row(name, duration(seconds), len(estimate.data), places)


def full_scale():
    evoked, forward, noise_cov = auditory(spacing=3.85)
    evoked = evoked.resample(1000 / len(evoked.times) * evoked.info["sfreq"])
    times = [timed(meeg.gamma_map, evoked, forward, noise_cov)[1] for _ in range(2)]
    header("columns", "samples", "first call", "warm", "peak memory of the process")
    columns = forward["sol"]["data"].shape[1]
    row(
        f"{columns:,}",
        len(evoked.times),
        *map(duration, times),
        f"{memory('VmHWM') / 2**30:.2f} GB",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mne", action="store_true", help="run MNE too, for several minutes")
    parser.add_argument("--full-scale", action="store_true", help="measure memory instead")
    options = parser.parse_args()
    mne.set_log_level("error")
    full_scale() if options.full_scale else speed(options.mne)
