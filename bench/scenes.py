"""Scenes on a line of 12 sensors that are not ideal, drawn in NumPy from their equations."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

from bench.problems import ar1, gaussian, line_array
from jaxsbl import doa

SENSORS = 12
LINE = doa.ula(SENSORS)


class Draw(NamedTuple):
    data: np.ndarray
    root: np.ndarray
    """Of the sources' covariance."""
    gains: np.ndarray
    deviations: np.ndarray
    """Of the noise in each sample."""


@dataclass(frozen=True)
class Scene:
    """Sources whose powers are in decibels above the noise at one sensor."""

    azimuth: tuple = (-17.3, 22.7)
    decibels: tuple = (10, 10)
    snapshots: int = 200
    is_coherent: bool = False
    fault: str = ""

    def draw(self, rng):
        """Snapshots, and what is true of them."""
        count, amplitudes = len(self.azimuth), 10 ** (np.array(self.decibels) / 20)
        root = np.diag(amplitudes)
        if self.is_coherent:
            root = (amplitudes * np.exp(2j * np.pi * rng.random(count)))[:, None]
        waveforms = gaussian(rng, (root.shape[1], self.snapshots), True)
        waveforms /= abs(waveforms) if self.snapshots == 1 else 1
        signal = line_array(SENSORS, np.array(self.azimuth)) @ root @ waveforms
        noise, bad = gaussian(rng, (SENSORS, self.snapshots), True), rng.integers(SENSORS)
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
            case "coloured":
                noise = np.linalg.cholesky(ar1(SENSORS, 0.4)) @ noise
            case "clicks":
                deviations /= np.sqrt(rng.chisquare(2, deviations.shape) / 2)
        return Draw(gains * signal + deviations * noise, root, gains[:, 0], deviations)

    def told(self, draw):
        """Weighted subspace fitting from the true angles, told the count and the fault.

        It knows each sensor's gain, but for the tilt of the phases, which turns every source alike
        and which no data could reveal. It knows the noise of each sensor or of each snapshot.
        """
        is_used, places = draw.gains != 0, np.arange(SENSORS)
        tilt = np.polyfit(places, np.angle(draw.gains), 1)[0]
        variances = draw.deviations[is_used] ** 2
        if self.fault in ("impulses", "clicks"):
            rows, columns = np.ones(len(variances)), variances.mean(axis=0) ** -0.5
        else:
            rows, columns = variances[:, 0] ** -0.5, 1
        gains = (draw.gains * np.exp(-1j * tilt * places))[is_used] * rows
        data = draw.data[is_used] * rows[:, None] * columns / self.snapshots**0.5
        vectors, values, _ = np.linalg.svd(data, full_matrices=False)
        signal = (vectors * (values - 1 / values))[:, : draw.root.shape[1]]

        def residual(azimuth):
            basis = np.linalg.qr(gains[:, None] * line_array(SENSORS, azimuth)[is_used])[0]
            return (signal - basis @ (basis.conj().T @ signal)).ravel().view(float)

        return least_squares(residual, self.azimuth, method="lm").x

    def bound(self, draw):
        """The mean Cramér-Rao bound on the squared error, or NaN where it does not apply."""
        if self.fault or self.snapshots == 1:
            return np.nan
        covariance = draw.root @ draw.root.conj().T
        scene = {"snr": 10 * np.log10(np.trace(covariance).real), "snapshots": self.snapshots}
        return np.mean(doa.cramer_rao(LINE, self.azimuth, correlation=covariance, **scene) ** 2)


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
    "each snapshot repeated 8 times": Scene(snapshots=2000, fault="oversampled"),
    "noise correlated between sensors": Scene(snapshots=2000, fault="coloured"),
    "nothing": Scene((), ()),
    "five in one snapshot": Scene((-50.2, -24.4, 1.3, 21.6, 47.1), (11,) * 5, 1, True),
}


class Study(NamedTuple):
    """Of `doa.locate`, told neither the noise nor the count."""

    right: float
    """The share of trials with the right count, over which the rest is measured."""
    error: float
    """The RMSE in degrees."""
    reference: float
    """The bound where it applies, and otherwise the RMSE of `Scene.told`."""
    covered: float
    """The share of errors within two standard errors."""


def study(scene, draws, locate=lambda data: doa.locate(data, LINE)):
    count, errors, claimed, references = len(scene.azimuth), [], [], []
    for draw in draws:
        found = jax.device_get(locate(draw.data))
        if found.count == count:
            order = np.argsort(found.azimuth[:count])
            errors.append(found.azimuth[order] - scene.azimuth)
            claimed.append(found.azimuth_error[order])
            bound = scene.bound(draw) if count else 0
            told = np.isnan(bound) and np.mean((scene.told(draw) - scene.azimuth) ** 2)
            references.append(np.nan_to_num(bound) + told)
    if not count:
        return Study(len(errors) / len(draws), np.nan, np.nan, np.nan)
    error, reference = np.sqrt([np.mean(np.square(errors)), np.mean(references)])
    covered = np.mean(np.abs(errors) < 2 * np.array(claimed))
    return Study(len(errors) / len(draws), error, reference, covered)
