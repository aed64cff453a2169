"""Fit random problems with default settings, and check each answer in double-precision NumPy."""

import argparse
import itertools

import jax
import numpy as np
from scipy.linalg import solve_triangular
from scipy.signal import lfilter

import jaxsbl
from bench.problems import add_noise, correlated, gaussian, gaussian_kernel, generator, line_array
from bench.timing import duration, header, row, timed
from tests import reference

# Sensors, atoms, snapshots, block size and dtype.
SHAPES = [
    (4, 40, 1, 1, "complex64"),
    (6, 180, 500, 1, "complex64"),
    (16, 360, 4, 1, "complex64"),
    (24, 120, 60, 2, "complex64"),
    (8, 5, 30, 1, "float32"),
    (12, 200, 300, 1, "float32"),
    (40, 300, 1, 1, "float32"),
    (32, 240, 20, 3, "float32"),
    (10, 180, 200, 1, "complex128"),
    (20, 100, 1, 4, "complex128"),
    (30, 600, 10, 1, "float64"),
    (5, 60, 8, 1, "float64"),
    (300, 24, 2, 2, "complex64"),
    (60, 60, 1, 1, "float32"),
    (150, 150, 1, 1, "float32"),
    (150, 150, 3, 2, "float64"),
]


def draw(rng, sensors, atoms, snapshots, dtype):
    complex_ = dtype.startswith("complex")
    if complex_ and rng.random() < 0.5:
        dictionary = line_array(sensors, np.linspace(-90, 90, atoms, endpoint=False))
    elif sensors == atoms and rng.random() < 0.75:
        points = rng.uniform(-1, 1, (sensors, rng.integers(1, 6)))
        dictionary = gaussian_kernel(points, 10 ** rng.uniform(-1, 0.3))
    else:
        coherence = rng.choice([0, 0.5, 0.9, 0.99])
        dictionary = lfilter([1], [1, -coherence], gaussian(rng, (sensors, atoms), complex_))
    count = min(atoms, int((1.5 * sensors) ** rng.random()))
    sources = correlated(rng, count, snapshots, rng.choice([0, 0.9, 1]), complex_)
    sources *= 10 ** rng.uniform(-1, 0, (count, 1))
    snr, unit = rng.uniform(-10, 80), 10 ** rng.uniform(-12, 6)
    data, noise = add_noise(
        rng, unit * dictionary[:, rng.choice(atoms, count, False)] @ sources, snr
    )
    return dictionary.astype(dtype), data.astype(dtype), noise, snr


def optimality(dictionary, data, gamma, noise, size):
    """By a QR factorisation, which keeps its digits at any SNR."""
    dictionary, data, gamma = (np.asarray(x) * np.float64(1) for x in (dictionary, data, gamma))
    root = np.hstack(
        [dictionary * np.sqrt(gamma.repeat(size)), float(noise) ** 0.5 * np.eye(len(data))]
    )
    factor = reference.adjoint(np.linalg.qr(reference.adjoint(root), mode="r"))
    columns, data = (solve_triangular(factor, x, lower=True) for x in (dictionary, data))
    s, q = (
        np.sum(np.abs(columns) ** 2, 0),
        np.mean(np.abs(reference.adjoint(data) @ columns) ** 2, 0),
    )
    return reference.distance(gamma, *(x.reshape(-1, size).sum(axis=1) for x in (s, q)))


@jax.jit
def fit_each(dictionary, data, noise, prior):
    return jax.vmap(lambda a, y, level: jaxsbl.fit(a, y, noise=level, prior=prior))(
        dictionary, data, noise
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10_000)
    options = parser.parse_args()
    each, rng = -(-options.problems // len(SHAPES) // 2), generator()

    header(
        "problem",
        "noise",
        "time",
        "NaN",
        "worst optimality if converged",
        "failed to 40 dB",
        "failed above",
        "most steps",
    )
    for (*shape, size, dtype), told in itertools.product(SHAPES, (True, False)):
        dictionary, data, noise, snr = map(
            np.array, zip(*(draw(rng, *shape, dtype) for _ in range(each)), strict=True)
        )
        with jax.enable_x64(dtype in ("float64", "complex128")):
            prior = jaxsbl.Blocks(size) if size > 1 else None
            fits, seconds = timed(fit_each, dictionary, data, noise if told else None, prior)
        fits = jax.device_get(fits)
        points = zip(dictionary, data, fits.gamma, fits.noise, strict=True)
        checked = [optimality(*point, size) for point in itertools.compress(points, fits.converged)]

        def failures(chosen, fits=fits):
            codes, counts = np.unique(fits.status[chosen & ~fits.converged], return_counts=True)
            named = [
                f"{n} {jaxsbl.Status(code).name}" for code, n in zip(codes, counts, strict=True)
            ]
            return f"{', '.join(named) or 0} of {chosen.sum()}"

        row(
            f"{shape[0]} x {shape[1]}, {shape[2]} snapshots, blocks of {size}, {dtype}",
            "given" if told else "estimated",
            duration(seconds),
            np.isnan(fits.gamma).any(axis=1).sum(),
            f"{np.max(checked):.2e}",
            failures(snr <= 40),
            failures(snr > 40),
            fits.steps.max(),
        )


if __name__ == "__main__":
    main()
