"""Fit random problems with default settings, and check each answer in double-precision NumPy."""

import argparse
import itertools
from typing import NamedTuple

import jax
import numpy as np
from scipy.linalg import block_diag, solve_triangular
from scipy.signal import lfilter

import jaxsbl
from bench import problems
from bench.problems import ar1, correlated, gaussian, gaussian_kernel, line_array
from bench.timing import duration, header, row, timed
from jaxsbl import Blocks, Clusters, ImpulsiveNoise, ScaledNoise, SensorNoise, Temporal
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


class Job(NamedTuple):
    """Problems of one shape, and the model that fits them."""

    sensors: int
    atoms: int
    snapshots: int
    dtype: str
    noise: object = "given"
    """Or else None, or the class of a noise model."""
    prior: object = None

    def __str__(self):
        prior = "atoms" if self.prior is None else type(self.prior).__name__
        if isinstance(self.prior, Blocks):
            prior += " of " + " to ".join(map(str, sorted({min(self.sizes), max(self.sizes)})))
        if (rho := getattr(self.prior, "rho", 0)) != 0:
            prior += f", ρ {'learned' if rho is None else rho}"
        return f"{self.sensors} x {self.atoms}, {self.snapshots} snapshots, {prior}, {self.dtype}"

    @property
    def sizes(self):
        """Of each block."""
        size = getattr(self.prior, "size", 1)
        return np.array(size) if np.ndim(size) else np.full(self.atoms // size, size)


UNEQUAL = [1, 7, 2, 4, 11, 5] * 4
JOBS = [
    *(
        Job(*shape, dtype, noise, Blocks(size) if size > 1 else None)
        for *shape, size, dtype in SHAPES
        for noise in ("given", None)
    ),
    Job(14, 150, 1, "float32", ScaledNoise),
    Job(9, 120, 40, "complex128", ScaledNoise),
    Job(12, 90, 80, "complex64", SensorNoise),
    Job(30, 200, 25, "float64", SensorNoise),
    Job(20, 60, 200, "float32", SensorNoise, Blocks(3)),
    Job(10, 100, 60, "complex64", ImpulsiveNoise),
    Job(80, 80, 1, "float64", ImpulsiveNoise),
    Job(40, 120, 1, "float32", "given", Blocks(6, None)),
    Job(24, 120, 5, "complex128", None, Blocks(4, None)),
    Job(36, 120, 2, "float32", None, Blocks(UNEQUAL)),
    Job(36, 120, 1, "float64", "given", Blocks(UNEQUAL, None)),
    Job(48, 140, 1, "float32", "given", Clusters()),
    Job(20, 100, 6, "complex128", None, Clusters()),
    Job(10, 50, 12, "float32", "given", Temporal(0.9)),
    Job(8, 60, 16, "complex64", "given", Temporal()),
    Job(12, 40, 20, "float64", None, Temporal()),
]


def draw_dictionary(rng, sensors, atoms, complex_):
    if complex_ and rng.random() < 0.5:
        return line_array(sensors, np.linspace(-90, 90, atoms, endpoint=False))
    if sensors == atoms and rng.random() < 0.75:
        points = rng.uniform(-1, 1, (sensors, rng.integers(1, 6)))
        return gaussian_kernel(points, 10 ** rng.uniform(-1, 0.3))
    coherence = rng.choice([0, 0.5, 0.9, 0.99])
    return lfilter([1], [1, -coherence], gaussian(rng, (sensors, atoms), complex_))


def draw(rng, job):
    """A dictionary, data, the variance of the noise on each sensor, and the SNR.

    Half of the problems of a structured prior have its structure, and the others do not.
    """
    complex_ = job.dtype.startswith("complex")
    dictionary = draw_dictionary(rng, job.sensors, job.atoms, complex_)
    count = min(job.atoms, int((1.5 * job.sensors) ** rng.random()))
    sources = correlated(rng, count, job.snapshots, rng.choice([0, 0.9, 1]), complex_)
    sources *= 10 ** rng.uniform(-1, 0, (count, 1))
    support = rng.choice(job.atoms, count, False)
    if job.prior is not None and rng.random() < 0.5:
        is_temporal = isinstance(job.prior, Temporal)
        sources = lfilter([1], [1, -rng.choice([0, 0.9, 0.999])], sources, axis=int(is_temporal))
        support = support if is_temporal else (support[0] + np.arange(count)) % job.atoms
    signal = 10 ** rng.uniform(-12, 6) * dictionary[:, support] @ sources
    snr = rng.uniform(-10, 80)
    noise = np.full(job.sensors, np.mean(np.abs(signal) ** 2) / 10 ** (snr / 10))
    if job.noise in (ScaledNoise, SensorNoise):
        noise *= problems.sensor_levels(rng, job.sensors)
    errors = np.sqrt(noise)[:, None] * gaussian(rng, signal.shape, complex_)
    if job.noise is ImpulsiveNoise:
        errors *= problems.impulses(rng, signal.shape)
    return dictionary.astype(job.dtype), (signal + errors).astype(job.dtype), noise, snr


def as_independent_atoms(job, dictionary, data, noise, rho):
    """The same evidence with noise of variance 1 and C = I, and the sizes of its blocks."""

    def root(size):
        values, vectors = np.linalg.eigh(ar1(size, rho * np.float64(1)))
        return vectors * np.sqrt(np.maximum(values, 0))

    deviations = np.sqrt(np.reshape(noise, (-1, 1)).astype(float))
    dictionary, data = dictionary / deviations, data / deviations
    if isinstance(job.prior, Temporal):
        expanded = np.kron(dictionary, root(job.snapshots))
        return expanded, data.reshape(-1, 1), job.sizes * job.snapshots
    if np.any(rho):
        dictionary = dictionary @ block_diag(*map(root, job.sizes))
    return dictionary, data, job.sizes


def optimality(job, dictionary, data, gamma, noise, rho):
    """By a QR factorisation, which keeps its digits at any SNR."""
    dictionary, data, sizes = as_independent_atoms(job, dictionary, data, noise, rho)
    gamma = gamma.astype(float)
    root = np.hstack([dictionary * np.sqrt(gamma.repeat(sizes)), np.eye(len(data))])
    factor = reference.adjoint(np.linalg.qr(reference.adjoint(root), mode="r"))
    columns, data = (solve_triangular(factor, x, lower=True) for x in (dictionary, data))
    s, q = (
        np.add.reduceat(x, np.cumsum(sizes) - sizes)
        for x in (
            np.sum(np.abs(columns) ** 2, 0),
            np.mean(np.abs(reference.adjoint(data) @ columns) ** 2, 0),
        )
    )
    if isinstance(job.prior, Clusters):
        # A fit does not report its runs. Each is stationary in its own factor, so all of them are.
        return abs(gamma @ (s - q)) / max(1, gamma @ s)
    return reference.distance(gamma, s, q)


def fit_each(job, *stacks):
    def fit(dictionary, data, variances):
        forms = {"given": variances[0], None: None, ScaledNoise: ScaledNoise(variances)}
        noise = forms[job.noise] if job.noise in forms else job.noise()
        return jaxsbl.fit(dictionary, data, noise=noise, prior=job.prior)

    return jax.jit(jax.vmap(fit))(*stacks)


def failures(statuses):
    codes, counts = np.unique(statuses[statuses != 0], return_counts=True)
    named = [f"{n} {jaxsbl.Status(code).name}" for code, n in zip(codes, counts, strict=True)]
    return f"{', '.join(named) or 0} of {len(statuses)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
    parser.add_argument("--problems", type=int, default=10_000, help="over all the rows")
    options = parser.parse_args()
    each = -(-options.problems // len(JOBS))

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
    for number, job in enumerate(JOBS):
        name = str(job), getattr(job.noise, "__name__", job.noise or "estimated")
        if not any(part in " ".join(name) for part in options.only or [""]):
            continue
        rng = np.random.default_rng([problems.SEED, number])
        dictionary, data, noise, snr = map(
            np.array, zip(*(draw(rng, job) for _ in range(each)), strict=True)
        )
        with jax.enable_x64(job.dtype in ("float64", "complex128")):
            fits, seconds = timed(fit_each, job, dictionary, data, noise)
        fits = jax.device_get(fits)
        points = zip(dictionary, data, fits.gamma, fits.noise, fits.rho, strict=True)
        # An impulsive fit is stationary for weights of the data that it does not report.
        is_checked = fits.converged & (job.noise is not ImpulsiveNoise)
        checked = [optimality(job, *point) for point in itertools.compress(points, is_checked)]
        row(
            *name,
            duration(seconds),
            np.isnan(fits.gamma).any(axis=1).sum(),
            f"{np.max(checked):.2e}" if checked else "",
            failures(fits.status[snr <= 40]),
            failures(fits.status[snr > 40]),
            fits.steps.max(),
        )
        jax.clear_caches()


if __name__ == "__main__":
    main()
