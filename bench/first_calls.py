"""Time first calls in fresh processes, beside another checkout of the package if one is given."""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench import problems
from bench.timing import header, row


def array_data(sensors, snapshots):
    rng = problems.generator()
    signal = problems.line_array(sensors, [-20.3, 31]) @ problems.gaussian(
        rng, (2, snapshots), True
    )
    return problems.line_array(sensors, problems.GRID), problems.add_noise(rng, signal, 10)[0]


def pruned(jaxsbl):
    jaxsbl.fit(*array_data(11, 100), prune=True)


def locate(jaxsbl):
    jaxsbl.doa.locate(array_data(12, 100)[1], np.outer(np.arange(12), [0, 0.5]))


def rows(jaxsbl):
    dictionary, data, _ = problems.sparse(problems.generator(), 52, 150, 4, 5, 20)
    for count in range(41, 53):
        fit = jaxsbl.fit(dictionary[:count], data[:count])
        jaxsbl.posterior(dictionary[:count], data[:count], fit)


def snapshots(jaxsbl):
    for count in range(40, 101, 6)[1:]:
        jaxsbl.fit(*array_data(11, count))


def kernel(jaxsbl, samples, dimensions, width):
    rng = problems.generator()
    points = rng.uniform(-3, 3, (samples, dimensions))
    targets = np.cos(2 * np.linalg.norm(points, axis=1)) + 0.2 * problems.gaussian(rng, samples)
    features = problems.gaussian_kernel(points, width)
    jaxsbl.posterior(features, targets, jaxsbl.fit(features, targets))


def shapes(jaxsbl):
    dictionary, data, _ = problems.sparse(problems.generator(), 40, 120, 2, 60, 20)
    for sensors, atoms, count in np.ndindex(10, 10, 10):
        used = slice(10 + 3 * sensors)
        jaxsbl.fit(dictionary[used, : 90 + 3 * atoms], data[used, : 20 + 4 * count], noise=0.02)


JOBS = {
    "a pruned fit of 11 x 180, noise unknown": pruned,
    "locate, 12 on a line": locate,
    "fit and posterior for 12 numbers of rows": rows,
    "fit for 10 numbers of snapshots": snapshots,
    "regression on a 400 x 400 kernel": lambda jaxsbl: kernel(jaxsbl, 400, 1, 1.0),
    "regression on a 1,500 x 1,500 kernel": lambda jaxsbl: kernel(jaxsbl, 1500, 2, 1.0),
}
MANY = "fit for 1,000 shapes"


def run_here(name, checkout):
    sys.path.insert(0, checkout)
    import jaxsbl

    start = time.perf_counter()
    JOBS.get(name, shapes)(jaxsbl)
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def run_afresh(name, checkout):
    """The seconds, and the peak memory in GB."""
    command = [sys.executable, "-m", __spec__.name, "--job", name, "--beside", str(checkout)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return tuple(map(float, subprocess.check_output(command, env=environment).split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", help="the folder of another checkout")
    parser.add_argument("--shapes", action="store_true", help=f"also {MANY}, in this checkout")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options, here = parser.parse_args(), Path(__file__).parents[1]
    if options.job:
        return run_here(options.job, options.beside)

    header("first", "time", "memory", "beside", "ratio")
    for name in [*JOBS, *[MANY] * options.shapes]:
        seconds, memory = run_afresh(name, here)
        cells = [name, f"{seconds:.1f} s", f"{memory:.2f} GB", "", ""]
        if options.beside and name != MANY:
            other = run_afresh(name, options.beside)[0]
            cells[3:] = f"{other:.1f} s", f"{seconds / other:.2f}"
        row(*cells)


if __name__ == "__main__":
    main()
