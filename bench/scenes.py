"""Scenes on a line of 12 sensors that are not ideal, drawn in NumPy from their equations."""

from dataclasses import dataclass

import numpy as np

from bench.problems import line_array

SENSORS = 12


def gaussian(rng, *shape):
    return rng.standard_normal((*shape, 2)) @ [1, 1j] / 2**0.5


@dataclass(frozen=True)
class Scene:
    """Sources whose powers are in decibels above the noise at one sensor."""

    azimuth: tuple = (-17.3, 22.7)
    decibels: tuple = (10, 10)
    snapshots: int = 200
    is_coherent: bool = False
    fault: str = ""

    def draw(self, rng):
        """Snapshots, the sources' covariance, and the weights of one who is told the fault."""
        count, amplitudes = len(self.azimuth), 10 ** (np.array(self.decibels) / 20)
        root = np.diag(amplitudes)
        if self.is_coherent:
            root = (amplitudes * np.exp(2j * np.pi * rng.random(count)))[:, None]
        waveforms = gaussian(rng, root.shape[1], self.snapshots)
        waveforms /= abs(waveforms) if self.snapshots == 1 else 1
        signal = line_array(SENSORS, np.array(self.azimuth)) @ root @ waveforms
        noise, bad = gaussian(rng, SENSORS, self.snapshots), rng.integers(SENSORS)
        deviations, gains = np.ones((SENSORS, self.snapshots)), np.ones((SENSORS, 1), complex)
        match self.fault:
            case "gains":
                gains += 0.03 * rng.standard_normal(gains.shape)
                gains *= np.exp(1j * np.radians(3) * rng.standard_normal(gains.shape))
            case "unequal":
                deviations *= 10 ** (rng.uniform(-6, 6, (SENSORS, 1)) / 20)
            case "dead":
                gains[bad], deviations[bad] = 0, 0
            case "deaf":
                gains[bad] = 0
            case "hissing":
                deviations[bad] = 30
            case "impulses":
                deviations /= np.sqrt(rng.chisquare(2, self.snapshots) / 2)
            case "oversampled":
                signal, noise = (np.repeat(x[:, ::8], 8, axis=1) for x in (signal, noise))
            case "clicks":
                deviations /= np.sqrt(rng.chisquare(2, deviations.shape) / 2)
        weights = (gains != 0) / np.maximum(deviations, 1e-9)
        return gains * signal + deviations * noise, root @ root.conj().T, weights


PATHS = {"azimuth": (3.3, 7.8), "decibels": (10, 7), "is_coherent": True}
SCENES = {
    "ideal, 5 dB": Scene(decibels=(5, 5)),
    "ideal, 20 dB, 2,000 snapshots": Scene(decibels=(20, 20), snapshots=2000),
    "30 dB between two": Scene(decibels=(35, 5)),
    "two coherent paths": Scene(**PATHS),
    "the same, 5,000 snapshots": Scene(**PATHS, snapshots=5000),
    "three coherent paths": Scene((-30.3, 3.3, 20.7), (10, 7, 5), is_coherent=True),
    "gain and phase errors, 5 dB": Scene(decibels=(5, 5), fault="gains"),
    "the same, 20 dB, 2,000 snapshots": Scene(decibels=(20, 20), snapshots=2000, fault="gains"),
    "noise varies by ±6 dB": Scene(snapshots=2000, fault="unequal"),
    "a dead sensor": Scene(fault="dead"),
    "a sensor that hears only its noise": Scene(fault="deaf"),
    "a hissing sensor": Scene(fault="hissing"),
    "Student-t snapshots": Scene(decibels=(5, 5), fault="impulses"),
    "Student-t samples": Scene(decibels=(5, 5), fault="clicks"),
    "nothing": Scene((), ()),
    "five in one snapshot": Scene((-50.2, -24.4, 1.3, 21.6, 47.1), (11,) * 5, 1, True),
}
