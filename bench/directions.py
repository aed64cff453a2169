"""Scenes that are not ideal; or, given a file to draw in, the RMSE and resolution of two sources.

Every method but `locate` is told the count.
"""

import argparse

import jax
import numpy as np
from doa_py.algorithm import esprit, root_music, smoothed_music
from doa_py.arrays import C, UniformLinearArray
from matplotlib.figure import Figure
from scipy.signal import find_peaks

import jaxsbl
from bench.problems import SEED, generator
from bench.scenes import SCENES, SENSORS, study
from bench.timing import header, row
from jaxsbl import doa, plot

POSITIONS, GRID = doa.ula(10), np.arange(-90, 90, 0.1)
BASE = {"snr": 10.0, "separation": 10.0, "correlation": 0.0, "snapshots": 100}
SWEEPS = {
    "snr": ("SNR (dB)", [-10.0, -5.0, 0.0, 10.0, 20.0, 30.0]),
    "separation": ("separation (degrees)", [1.0, 2.0, 3.0, 5.0, 10.0, 20.0]),
    "correlation": ("correlation", [0.0, 0.5, 0.9, 0.99, 1.0]),
    "snapshots": ("snapshots", [10, 30, 100]),
}


def trial(key, angles, snr, correlation, snapshots):
    data = doa.simulate(
        key, POSITIONS, angles, snr=snr, correlation=correlation, snapshots=len(snapshots)
    )
    dictionary = doa.steering(POSITIONS, GRID)
    model = jaxsbl.model_covariance(
        dictionary, jaxsbl.fit(dictionary, data, noise=2 / 10 ** (snr / 10))
    )
    spectra = {
        "MVAB": jaxsbl.mvab(dictionary, data).power,
        "MUSIC": jaxsbl.music(dictionary, data, 2),
        "RVM-MUSIC": jaxsbl.music(dictionary, model, 2),
    }
    return data, doa.locate(data, POSITIONS).azimuth[:2], spectra


def peaks(spectrum, count=2):
    found, heights = find_peaks(spectrum, height=0)
    return GRID[found[np.argsort(heights["peak_heights"])[-count:]]]


def estimates(trials, snr, separation, correlation, snapshots):
    angles = 3.33 + np.array([0, separation])
    args = angles, snr, correlation, np.zeros(snapshots)
    sets, located, spectra = jaxsbl.monte_carlo(
        trial, jax.random.key(SEED), trials, args=args, progress=False
    )
    # doa-py's steering vectors are the conjugates of these.
    peers = [(data.conj().astype(complex), 2, UniformLinearArray(10, 0.5), C) for data in sets]
    found = {"locate": located} | {name: map(peaks, stack) for name, stack in spectra.items()}
    found["doa-py Root-MUSIC"] = [root_music(*x) for x in peers]
    found["doa-py ESPRIT"] = [esprit(*x) for x in peers]
    found["doa-py smoothed MUSIC"] = [peaks(smoothed_music(*x, GRID, 7)) for x in peers]
    # With one estimate for two sources, it stands for both. With none, broadside does.
    errors = {
        name: np.array([np.sort(np.resize(np.real(x[~np.isnan(x)]), 2)) - angles for x in each])
        for name, each in found.items()
    }
    bound = doa.cramer_rao(POSITIONS, angles, snr=snr, correlation=correlation, snapshots=snapshots)
    return errors, np.sqrt(np.mean(bound**2)), separation


def peer_error(method, scene, draws):
    """The RMSE of a peer. Where it has too few peaks, its first stands for the others too."""
    count, array, errors = len(scene.azimuth), UniformLinearArray(SENSORS, 0.5), []
    for draw in draws:
        found = np.real(method(draw.data.conj(), count, array, C))
        errors.append(np.sort(np.resize(np.nan_to_num(found), count)) - scene.azimuth)
    return np.sqrt(np.mean(np.square(errors)))


def scenes(trials):
    def smoothed(data, count, *rest):
        rough = peaks(smoothed_music(data, count, *rest, GRID, 8), count)
        fine = rough[:, None] + np.linspace(-0.1, 0.1, 401)
        heights = smoothed_music(data, count, *rest, fine.ravel(), 8).reshape(fine.shape)
        return fine[np.arange(len(fine)), heights.argmax(axis=1)]

    header("scene", "count right", "RMSE", "over reference", "covered", "smoothed MUSIC", "ESPRIT")
    for name, scene in SCENES.items():
        rng = generator()
        draws = [scene.draw(rng) for _ in range(trials)]
        right, error, reference, covered = study(scene, draws)
        if not scene.azimuth:
            row(name, f"{right:.1%}", *[""] * 5)
            continue
        # A covariance about the mean, as the peers take, needs two snapshots.
        peers = [
            f"{peer_error(method, scene, draws):.2g}" if scene.snapshots > 1 else ""
            for method in (smoothed, esprit)
        ]
        row(
            name,
            f"{right:.1%}",
            f"{error:.2g}",
            f"{error / reference:.2f}",
            f"{covered:.0%}",
            *peers,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("png", nargs="?")
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    if options.png is None:
        scenes(options.trials)
    else:
        curves(options)


def curves(options):
    figure = Figure(figsize=(15, 7), layout="constrained")
    for (top, bottom), (key, (xlabel, values)) in zip(
        figure.subplots(2, 4).T, SWEEPS.items(), strict=True
    ):
        errors, bounds, gaps = zip(
            *(estimates(options.trials, **BASE | {key: v}) for v in values), strict=True
        )
        top.plot(values, bounds, "k--", label="Cramér-Rao bound")
        for name in errors[0]:
            style = {"zorder": 3, "linewidth": 2.5} if name == "locate" else {"linewidth": 1}
            each = [e[name] for e in errors]
            plot.error_curve(values, each, xlabel=xlabel, label=name, ax=top, **style)
            resolved = [
                np.all(abs(e[name]) < gap / 2, 1).mean()
                for e, gap in zip(errors, gaps, strict=True)
            ]
            bottom.plot(values, resolved, marker=".", **style)
        top.get_legend().remove()
        bottom.set(xlabel=xlabel, ylabel="trials resolved", ylim=(-0.03, 1.03))
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=8)
    figure.savefig(options.png, dpi=75)


if __name__ == "__main__":
    main()
