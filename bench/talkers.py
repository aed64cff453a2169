"""Azimuths in the microphone recordings, beside pyroomacoustics. Every method gets the count."""

import numpy as np
import pyroomacoustics
from scipy.io import wavfile
from scipy.signal import stft

from bench.problems import MICROPHONES, TALKERS
from bench.recordings import RECORDINGS
from bench.timing import duration, header, row, timed
from jaxsbl import doa

BAND = 1000, 5000


def ours(signal, rate, count):
    return doa.locate_wideband(signal, rate, MICROPHONES, band=BAND, sources=count).azimuth


def peer(name):
    def locate(signal, rate, count):
        grid = {
            "azimuth": np.radians(np.arange(0, 360, 2)),
            "colatitude": np.radians(np.arange(10, 91, 10)),
        }
        method = pyroomacoustics.doa.algorithms[name](
            MICROPHONES.T, rate, 256, num_src=count, dim=3, **grid
        )
        method.locate_sources(stft(signal.astype(float), nperseg=256)[2], freq_range=BAND)
        return np.degrees(method.azimuth_recon)

    return locate


def main():
    header("recording", "nominal", "locate_wideband", "SRP", "NormMUSIC")
    for path in sorted(RECORDINGS.glob("microphones/*.wav")):
        (rate, samples), count = wavfile.read(path), int(path.name[0])
        ours(samples.T, rate, count)
        results = [
            timed(method, samples.T, rate, count)
            for method in (ours, peer("SRP"), peer("NormMUSIC"))
        ]
        cells = [
            f"{', '.join(f'{a:.0f}' for a in np.sort(found))} in {duration(t)}"
            for found, t in results
        ]
        row(
            f"{path.stem}, {len(samples) / rate:.1f} s",
            ", ".join(map(str, TALKERS[:count])),
            *cells,
        )


if __name__ == "__main__":
    main()
