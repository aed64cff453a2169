"""Directions from recordings: simulated, of real talkers, and of loudspeakers in a real room."""

import tracemalloc

import jax
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from scipy.io import wavfile

from bench.problems import MICROPHONES, TALKERS, delayed, gaussian
from bench.rooms import ROOMS, take
from jaxsbl import doa
from tests.test_gradients import assert_derivative

RATE, BAND = 16_000, (1000, 5000)


def record(waveform, azimuth):
    return delayed(waveform, RATE, MICROPHONES, azimuth, 20)


def locate(signal, **options):
    return doa.locate_wideband(signal, RATE, MICROPHONES, band=BAND, **options)


@pytest.mark.parametrize("seconds", [0.5, 30])
def test_sources_with_their_own_spectra_are_counted_once(seconds, rng):
    samples = int(seconds * RATE)
    low, high = (np.convolve(gaussian(rng, samples), taps, "same") for taps in ([1] * 4, [1, -1]))
    signal = record(low, 30) + record(high, 140) + 0.03 * gaussian(rng, (4, samples))
    found = locate(signal * [[1], [3], [0.5], [1]])
    assert (found.count, found.set_aside.any()) == (2, False)
    assert doa.angular_error(found.azimuth, [30, 140], found.elevation, 20).max() < 1.5


@pytest.mark.parametrize("level", [0, 10])
def test_a_dead_or_hissing_microphone_is_set_aside(level, rng):
    signal = record(gaussian(rng, RATE), 70) + 0.1 * gaussian(rng, (4, RATE))
    signal[2] = level * (gaussian(rng, RATE) + 0.1 * signal[2])
    found = locate(signal)
    assert (found.count, np.flatnonzero(found.set_aside).tolist()) == (1, [2])
    assert_allclose(found.azimuth[0], 70, atol=0.5)


def test_neither_a_loud_bin_nor_a_silent_one_misleads(rng):
    spectra = np.fft.rfft(record(gaussian(rng, 90_000), 30) + 0.3 * gaussian(rng, (4, 90_000)))
    spectra[:, 16_000:18_000] = 0
    tone = np.cos(2 * np.pi * 2000 / RATE * np.arange(90_000))
    found = locate(np.fft.irfft(spectra) + 200 * record(tone, 250))
    assert_allclose([found.azimuth[0], found.elevation[0]], [30, 20], atol=2)


def test_baseband_samples(rng):
    ring, rate, carrier = doa.circular(5, 0.2), 2.4e6, 433e6
    leads = ring @ [np.cos(1.0), np.sin(1.0), 0] / 3e8
    delays = np.exp(2j * np.pi * np.outer(leads, carrier + np.fft.fftfreq(8192, 1 / rate)))
    signal = np.fft.ifft(gaussian(rng, 8192, True) * delays, norm="ortho")
    signal += gaussian(rng, signal.shape, True)
    options = {"carrier": carrier, "speed": 3e8, "elevation": 0}
    found = doa.locate_wideband(signal, rate, ring, band=(-1e6, 1e6), **options)
    assert found.count == 1
    assert abs(found.azimuth[0] - np.degrees(1)) < 3 * found.azimuth_error[0] < 1


def test_a_mapped_recording_is_read_in_pieces(tmp_path, rng):
    clip = (1000 * record(gaussian(rng, RATE), 70) + 100 * gaussian(rng, (4, RATE))).astype(
        np.int16
    )
    np.save(tmp_path / "long.npy", np.tile(clip.T, (400, 1)))
    mapped = np.load(tmp_path / "long.npy", mmap_mode="r").T
    locate(clip)
    resident = psutil.Process().memory_info().rss
    tracemalloc.start()
    found = locate(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, psutil.Process().memory_info().rss - resident) < mapped.nbytes / 3
    assert found.count == 1
    assert_allclose(found.azimuth[0], 70, atol=0.2)


@pytest.mark.parametrize("name", ["1src_150cm", "2src_050cm", "2src_250cm", "3src_150cm"])
def test_real_talkers_in_either_half(recordings, name):
    signal, count = wavfile.read(recordings / "microphones" / f"{name}.wav")[1].T, int(name[0])
    for part in signal, *np.array_split(signal, 2, axis=1):
        assert_allclose(np.sort(locate(part).azimuth[:count]), TALKERS[:count], atol=5)


def test_loudspeakers_in_a_room(recordings, rng, figure):
    errors, surplus = [], []
    for room in ROOMS:
        for count in 1, 2, 2, 3, 3:
            *recording, truth = take(rng, room, count, 2, recordings)
            found = doa.locate_wideband(*recording, band=(500, 4000), max_sources=4)
            errors.extend(doa.angular_error(found.azimuth[:count], truth))
            surplus.append(int(found.count) - count)
    assert figure("worst", np.max(errors)) < 12
    assert figure("median", np.median(errors)) < 3.5
    assert figure("too many", surplus).count(0) >= 8
    assert max(surplus) <= 1


@pytest.mark.usefixtures("x64")
def test_a_traced_recording_differentiates(rng):
    @jax.jit
    def azimuth(signal, speed):
        options = {"speed": speed, "sources": 1, "elevation": 20, "frame": 32, "grid": 90}
        return locate(signal, **options).azimuth[0]

    signal = record(gaussian(rng, 2000), 70) + 0.3 * gaussian(rng, (4, 2000))
    assert_allclose(azimuth(signal, 343.0), 70, atol=1)
    assert_derivative(rng, azimuth, signal, np.array(343.0), step=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((99, 4), {"band": (1, 2)}, r"\(99, 4\)"),
        ((4, 99), {"band": (1, 5000)}, r"\[0, 4000\].*\(1, 5000\)"),
        ((4, 99), {"band": (-100, 100), "carrier": 1e6}, r"of the carrier.*\(-100, 100\)"),
        ((4, 99), {"band": (1, 100), "carrier": -1}, "carrier"),
    ],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        doa.locate_wideband(np.ones(shape), 8000, MICROPHONES, **options)
