"""Trials a second of `monte_carlo`, beside a NumPy loop of MacKay's rule on the same data."""

import resource

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxsbl
from bench import baselines, problems
from bench.timing import duration, header, row, timed
from tests import reference

SETS, CHECKED = 256, 20


def table_1(rng, correlation):
    data = [problems.table_1(rng, correlation) for _ in range(SETS)]
    return problems.line_array(10, problems.GRID), data, problems.TABLE_1_NOISE


def large_array(rng):
    def draw():
        steering = problems.line_array(64, rng.uniform(-60, 60, 5))
        signal = steering @ problems.gaussian(rng, (5, 8), True)
        return signal + np.sqrt(0.5) * problems.gaussian(rng, signal.shape, True)

    grid = np.linspace(-90, 90, 1000, endpoint=False)
    return problems.line_array(64, grid), [draw() for _ in range(SETS)], 0.5


def blocks(rng):
    dictionary, _, noise, _ = problems.slides(rng)
    signals = np.array([problems.slides(rng)[3] for _ in range(SETS)])
    data = signals @ dictionary.T + np.sqrt(noise) * problems.gaussian(rng, (SETS, 100))
    return dictionary, data, noise


def trial(key, dictionary, sets, noise, prior):
    data = sets[jax.random.randint(key, (), 0, len(sets))]
    fit = jaxsbl.fit(dictionary, data, noise=noise, prior=prior)
    return fit.converged, fit.steps


def compare(name, dictionary, sets, noise, trials, size=1, rho=0.0):
    single = np.complex64 if np.iscomplexobj(dictionary) else np.float32
    folded = reference.fold(dictionary, size, rho).astype(single)
    dictionary, sets = dictionary.astype(single), np.array(sets, single)
    prior = None if size == 1 else jaxsbl.Blocks(size, rho)

    excess, loop = [], []
    for data in sets[:CHECKED]:
        # The loop gets whichever number of BLAS threads suits it.
        with threadpool_limits(1):
            gamma, alone = timed(baselines.mackay, folded, data, noise, size)
        loop.append((alone, timed(baselines.mackay, folded, data, noise, size)[1]))
        ours = jaxsbl.fit(dictionary, data, noise=noise, prior=prior).gamma
        costs = [reference.cost(dictionary, data, g, noise, size, rho) for g in (ours, gamma)]
        excess.append(costs[0] - costs[1])
    loop = np.mean(loop, axis=0).min()

    options = {"args": (dictionary, sets, noise, prior), "progress": False}
    jaxsbl.monte_carlo(trial, jax.random.key(problems.SEED), 256, **options)
    (converged, steps), seconds = timed(
        jaxsbl.monte_carlo, trial, jax.random.key(problems.SEED), trials, **options
    )
    row(
        name,
        f"{trials / seconds:,.0f}",
        duration(loop),
        f"{loop * trials / seconds:.0f}x",
        f"{np.median(excess):+.1e}",
        f"{converged.mean():.2%}",
        f"{np.median(steps):.0f}, {steps.max()}",
    )


def simulated(key):
    positions, angles = jaxsbl.doa.ula(10), problems.TABLE_1_ANGLES
    data = jaxsbl.doa.simulate(key, positions, angles, power=problems.TABLE_1_POWERS, snr=0)
    dictionary = jaxsbl.doa.steering(positions, problems.GRID)
    return jaxsbl.fit(dictionary, data, noise=problems.TABLE_1_NOISE).converged


def main():
    header("simulated trials", "time", "converged", "peak memory of the process")
    for trials in (10_000, 100_000):
        converged, seconds = timed(
            jaxsbl.monte_carlo, simulated, jax.random.key(problems.SEED), trials, progress=False
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        row(f"{trials:,}", duration(seconds), f"{converged.mean():.3%}", f"{peak:.0f} MB")

    rng = problems.generator()
    header(
        "problem",
        "trials/s",
        "NumPy, a trial",
        "ratio",
        "median cost above NumPy's",
        "converged",
        "median, most steps",
    )
    compare("10 x 180, uncorrelated", *table_1(rng, 0.0), 10_000)
    compare("10 x 180, correlated", *table_1(rng, 0.995), 10_000)
    compare("64 x 1,000, 8 snapshots", *large_array(rng), 512)
    compare("100 x 256, blocks of 8", *blocks(rng), 2048, 8, 0.9)


if __name__ == "__main__":
    main()
