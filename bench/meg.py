"""The MEG test problem beside invertmeeg and, on request, MNE. Each solver has its own process."""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxsbl
from bench import problems
from bench.timing import duration, header, row, timed, warm
from tests import reference


def ours(dictionary, data, noise):
    return np.asarray(jaxsbl.fit(dictionary, data, noise=noise).gamma)


def invertmeeg(dictionary, data, noise):
    from invert.solvers.bayesian.sbl_core import sbl_iterate

    result = sbl_iterate(dictionary, data, noise * np.eye(len(data), dtype=data.dtype))
    gamma = np.zeros(dictionary.shape[1])
    gamma[result.active_set] = result.gammas
    return gamma


def mne_gamma_map(dictionary, data, noise):
    from mne.inverse_sparse._gamma_map import _gamma_map_opt

    dictionary, data = dictionary.astype(float), data.astype(float)
    courses, active = _gamma_map_opt(data.copy(), dictionary.copy(), noise, verbose="error")
    # It does not return γ, but its estimate is γ times the filtered residual.
    filtered = dictionary[:, active].T @ (data - dictionary[:, active] @ courses) / noise
    gamma = np.zeros(dictionary.shape[1])
    gamma[active] = np.linalg.norm(courses, axis=1) / np.linalg.norm(filtered, axis=1)
    return gamma


def memory(field):
    """Bytes resident now (VmRSS) or at most so far (VmHWM), on Linux."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def run(solver, path, scenes):
    """The first call's time, γ and the time for each scene, and the peak memory above idle."""
    jax.block_until_ready(jax.numpy.ones(1) + 1)
    if solver is invertmeeg:
        import invert.solvers.bayesian.sbl_core  # noqa: F401
    idle, dictionary = memory("VmRSS"), np.load(path)
    first = timed(solver, dictionary, *scenes[0])[1] if solver is ours else None
    return first, [timed(solver, dictionary, *scene) for scene in scenes], memory("VmHWM") - idle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atoms", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--mne", action="store_true", help="about a minute a seed at 10,000 atoms")
    parser.add_argument("--alone", action="store_true", help="run no peer")
    options = parser.parse_args()

    dictionary = problems.lead_fields(problems.generator(), options.atoms).astype(np.float32)
    scenes = [
        problems.meg_data(problems.generator(seed), dictionary) for seed in range(options.seeds)
    ]
    scenes = [(data.astype(np.float32), float(noise)) for data, noise in scenes]
    square = dictionary[:, :275].copy()
    unit = warm(lambda: square @ dictionary)

    results = {}
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, dictionary)
        for solver in [ours] + [invertmeeg] * (not options.alone) + [mne_gamma_map] * options.mne:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[solver.__name__] = process.submit(run, solver, file.name, scenes).result()

    def measure(function, fits):
        pairs = zip(scenes, fits, strict=True)
        return np.array(
            [function(dictionary, data, gamma, noise) for (data, noise), (gamma, _) in pairs]
        )

    costs = {name: measure(reference.cost, result[1]) for name, result in results.items()}
    best, fastest = (
        np.min(list(costs.values()), axis=0),
        np.mean([t for _, t in results["ours"][1]]),
    )
    header(
        "solver",
        "first call",
        "mean time",
        "ratio",
        "products",
        "worst excess cost",
        "worst optimality",
        "peak memory",
    )
    for name, (first, fits, peak) in results.items():
        seconds = np.mean([seconds for _, seconds in fits])
        row(
            name,
            duration(first) if first else "",
            duration(seconds),
            f"{seconds / fastest:.1f}x",
            f"{seconds / unit:.1f}",
            f"{np.max(costs[name] - best):.1e}",
            f"{measure(reference.optimality, fits).max():.1e}",
            f"{peak / 2**20:.0f} MB, {peak / dictionary.nbytes:.1f} dictionaries",
        )
    print(f"\nOne NumPy product of 275 x 275 by 275 x {options.atoms:,}: {duration(unit)}")


if __name__ == "__main__":
    main()
