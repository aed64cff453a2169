"""Talkers on four microphones and loudspeakers in a room, beside pyroomacoustics."""

import numpy as np
import pyroomacoustics
from scipy.io import wavfile
from scipy.signal import stft

from bench.problems import MICROPHONES, TALKERS, generator
from bench.recordings import RECORDINGS
from bench.rooms import ROOMS, take
from bench.timing import duration, header, row, timed
from jaxsbl import doa

TALKER_BAND, ROOM_BAND, TAKES = (1000, 5000), (500, 4000), 15


def ours(signal, rate, positions, band, count):
    return doa.locate_wideband(signal, rate, positions, band=band, sources=count).azimuth


def peer(name):
    def locate(signal, rate, positions, band, count):
        grid = {
            "azimuth": np.radians(np.arange(0, 360, 2)),
            "colatitude": np.radians(np.arange(10, 91, 10)),
        }
        method = pyroomacoustics.doa.algorithms[name](
            positions.T, rate, 256, num_src=count, dim=3, **grid
        )
        method.locate_sources(stft(signal.astype(float), nperseg=256)[2], freq_range=band)
        return np.degrees(method.azimuth_recon)

    return locate


METHODS = {"locate_wideband": ours, "SRP": peer("SRP"), "NormMUSIC": peer("NormMUSIC")}


def talkers():
    header("recording", "nominal", *METHODS, "count, not told")
    for path in sorted(RECORDINGS.glob("microphones/*.wav")):
        (rate, samples), count = wavfile.read(path), int(path.name[0])
        recording = samples.T, rate, MICROPHONES
        ours(*recording, TALKER_BAND, count)
        results = [timed(method, *recording, TALKER_BAND, count) for method in METHODS.values()]
        cells = [
            f"{', '.join(f'{a:.0f}' for a in np.sort(found))} in {duration(t)}"
            for found, t in results
        ]
        counted = doa.locate_wideband(*recording, band=TALKER_BAND).count
        nominal = ", ".join(map(str, TALKERS[:count]))
        row(f"{path.stem}, {len(samples) / rate:.1f} s", nominal, *cells, counted)


def rooms():
    """Each cell has the median error, the worst, and the takes with all within 12 degrees."""
    header("loudspeakers", *METHODS, "count right, not told", "most too many")
    rng = generator()
    for count in 1, 2, 3:
        takes = [take(rng, room, count) for room in ROOMS for _ in range(TAKES)]
        cells = []
        for method in METHODS.values():
            errors = [doa.angular_error(method(*x, ROOM_BAND, count), truth) for *x, truth in takes]
            errors = np.nan_to_num(errors, nan=180)
            within = np.sum(errors.max(axis=1) <= 12)
            cells.append(f"{np.median(errors):.1f}, {errors.max():.1f}, {within} of {len(takes)}")
        counts = np.array([doa.locate_wideband(*x, band=ROOM_BAND).count for *x, _ in takes])
        row(count, *cells, f"{np.sum(counts == count)} of {len(takes)}", counts.max() - count)


if __name__ == "__main__":
    talkers()
    rooms()
