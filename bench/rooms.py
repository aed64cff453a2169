"""Loudspeakers in a real room, from its measured impulse responses."""

import numpy as np
from scipy.signal import fftconvolve, lfilter

from bench.recordings import RECORDINGS

ROOMS = "absorption_000", "absorption_100"


def waveform(rng, samples, rate):
    """White noise, or noise with a falling spectrum that comes in syllables."""
    noise = rng.standard_normal(samples)
    if rng.random() < 0.5:
        return noise
    knots = np.arange(0, samples + rate, rate // 6)
    envelope = np.interp(np.arange(samples), knots, rng.random(len(knots)) ** 2)
    speech = envelope * lfilter([1], [1, -0.9], noise)
    return speech / speech.std()


def take(rng, room, count, seconds=3, folder=RECORDINGS):
    """A recording of loudspeakers at least 60 degrees apart, its rate, positions and azimuths."""
    with np.load(folder / "rooms" / f"{room}.npz") as file:
        responses, azimuths, rate = file["responses"], file["azimuths"], int(file["sample_rate"])
        positions = file["positions"]
    while True:
        chosen = np.sort(rng.choice(len(azimuths), count, replace=False))
        if np.diff(chosen, append=chosen[0] + len(azimuths)).min() > 1:
            break
    samples = seconds * rate
    sounds = [fftconvolve(waveform(rng, samples, rate)[None], responses[k], axes=1) for k in chosen]
    signal = sum(sounds)[:, :samples]
    signal += 0.03 * signal.std() * rng.standard_normal(signal.shape)
    return signal, rate, positions, azimuths[chosen].astype(float)
