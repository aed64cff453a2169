"""`meeg.gamma_map` end to end on the real auditory response, and its memory at full scale."""

import argparse
import tempfile
from pathlib import Path

import mne
import numpy as np

from bench.meg import memory
from bench.problems import gaussian, generator
from bench.recordings import auditory
from bench.timing import duration, header, row, timed
from jaxsbl import meeg


def speed(with_mne):
    evoked, forward, noise_cov = auditory()
    evoked.crop(0.05, 0.15)
    calls = [("default, first call", meeg.gamma_map, None), ("default, warm", meeg.gamma_map, None)]
    calls += [(f"alpha = 1/nave, {call}", meeg.gamma_map, 1 / 6) for call in ("first call", "warm")]
    calls += [("MNE", mne.inverse_sparse.gamma_map, 1 / 6)] * with_mne
    header("305 x 17,016", "time", "sources", "the strongest three (mm)")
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


def raw_hour():
    """An hour on disk, which is the same minute of noise and the response, 60 times over."""
    evoked, forward, noise_cov = auditory()
    evoked.pick("meg")
    data = np.tile(evoked.data, 86)
    data += evoked.data.std(axis=1, keepdims=True) * gaussian(generator(), data.shape)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "minute_raw.fif"
        mne.io.RawArray(data, evoked.info).save(path)
        raw = mne.concatenate_raws([mne.io.read_raw_fif(path) for _ in range(60)])
        seconds = timed(meeg.make_rvm, raw, forward, noise_cov)[1]
    header("minutes", "make_rvm", "peak memory of the process")
    row(f"{raw.duration / 60:.0f}", duration(seconds), f"{memory('VmHWM') / 2**30:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mne", action="store_true", help="run MNE too, for several minutes")
    parser.add_argument("--full-scale", action="store_true", help="measure memory instead")
    parser.add_argument("--raw-hour", action="store_true", help="measure make_rvm instead")
    options = parser.parse_args()
    mne.set_log_level("error")
    if options.raw_hour:
        raw_hour()
    elif options.full_scale:
        full_scale()
    else:
        speed(options.mne)
