"""The experiment of Wipf and Nagarajan's Table 1 and Figure 1: ``python -m jaxsbl.demo [PNG]``."""

import argparse
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.signal import find_peaks

import jaxsbl
from jaxsbl import doa, plot

AZIMUTHS = np.array([-42.6, -16.1, 34.9, 62.3])
POWERS = np.array([6.16, 14.19, 7.53, 1.97])
GRID = np.arange(-90.0, 90.0)
POSITIONS = doa.ula(10)


def spectra(data: jax.Array) -> dict[str, jax.Array]:
    """The power that each beamformer sees on the grid. None is told the noise or the count."""
    dictionary, sources = (
        doa.steering(POSITIONS, GRID),
        np.asarray(doa.steering(POSITIONS, AZIMUTHS)),
    )
    fit = jaxsbl.fit(dictionary, data)
    ideal = sources * POWERS @ sources.conj().T + POWERS.sum() * np.eye(len(POSITIONS))
    return {
        "RVM-γ": jaxsbl.rvm_gamma(dictionary, data, fit).power,
        "RVM-ν": jaxsbl.rvm_nu(dictionary, data, fit).power,
        "MVAB": jaxsbl.mvab(dictionary, data).power,
        "ideal MVAB": jaxsbl.mvab(dictionary, jaxsbl.Covariance(ideal, 200)).power,
    }


def highest_peaks(power: jax.Array) -> np.ndarray:
    """The azimuths of the four highest peaks, ascending."""
    # A source between two grid points shares its amplitude between them.
    pooled = np.convolve(np.sqrt(np.asarray(power)), [0.5, 1, 0.5], "same")
    peaks, found = find_peaks(pooled, height=0)
    return np.sort(GRID[peaks[np.argsort(found["peak_heights"])[-len(AZIMUTHS) :]]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("png", nargs="?", default="figure_1.png", help="where to save the figure")
    path = parser.parse_args().png

    figure = Figure(figsize=(9, 6), layout="constrained")
    for ax, correlation in zip(figure.subplots(2), (0.0, 0.995), strict=True):
        data = doa.simulate(
            jax.random.key(0), POSITIONS, AZIMUTHS, power=POWERS, correlation=correlation, snr=0
        )
        title = (
            f"Sources correlated at {correlation:.1%}" if correlation else "Uncorrelated sources"
        )
        print(f"{title}, azimuths in degrees")
        print(f"  {'true':<12}" + "".join(f"{angle:7.1f}" for angle in AZIMUTHS))
        for name, power in spectra(data).items():
            print(f"  {name:<12}" + "".join(f"{angle:7.1f}" for angle in highest_peaks(power)))
            style: dict[str, Any] = (
                {"color": "black", "linestyle": "--", "linewidth": 1} if "ideal" in name else {}
            )
            plot.spectrum(GRID, power, sources=AZIMUTHS, label=name, ax=ax, **style)
        ax.set_title(title)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
