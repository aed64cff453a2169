"""Operators too large to store, beside covariance-free EM and an ℓ1 solver at its best penalty."""

import argparse
import multiprocessing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxsbl
from bench import transforms
from bench.meg import memory
from bench.problems import generator
from bench.timing import duration, header, row, timed

PROBLEMS = {
    "cosines, 16,384": partial(transforms.cosines, atoms=16_384),
    "cosines, 262,144": partial(transforms.cosines, atoms=262_144),
    "exponential decay, 65,536": partial(transforms.decays, atoms=65_536),
    "Gaussian blur, 65,536": lambda rng: transforms.blurred(rng, 65_536),
    "image, 512 x 512": partial(transforms.scanned, side=512),
}
SMALL_PROBLEMS = {
    "cosines": partial(transforms.cosines, atoms=2048),
    "wavelets": partial(transforms.scanned, side=32, share=0.05),
    "exponential decay": partial(transforms.decays, atoms=512),
    "Gaussian blur": lambda rng: transforms.blurred(rng, 1024),
    "blur in a plane": lambda rng: transforms.blurred(rng, 32, 32, width=1.5),
    "tones": partial(transforms.tones, atoms=1024),
}


def ours(task):
    fit = jaxsbl.fit(task.operator, task.data, noise=task.noise, prune=True)
    return jaxsbl.posterior(task.operator, task.data, fit)


def products(task):
    """Φ and Φᵀ, on one vector."""
    function, zeros = task.operator.function, jnp.zeros(task.operator.atoms)
    return function, lambda data: jax.linear_transpose(function, zeros)(data)[0]


def cofem(task, probes=10, steps=50, tolerance=1e-7, most_iterations=400):
    """A compiled CoFEM (Lin, Song, Bilgic and Ba), with the settings of its authors' example.

    It gives the mean, and the number of times that it applied the operator or its transpose.
    """
    forward, backward = products(task)
    normal = jax.vmap(lambda x: backward(forward(x)))

    def solve(ridge, right):
        """Preconditioned conjugate gradients, for all the rows of ``right`` side by side."""

        def iterate(state):
            found, residual, direction, energy, count = state
            image = normal(direction) + ridge * direction
            length = energy / jnp.sum(direction * image, axis=1, keepdims=True)
            residual -= length * image
            following = jnp.sum(residual**2 / (1 + ridge), axis=1, keepdims=True)
            turned = residual / (1 + ridge) + following / energy * direction
            return found + length * direction, residual, turned, following, count + 1

        def is_unfinished(state):
            is_short = jnp.sum(state[1] ** 2) > tolerance * jnp.sum(right**2)
            return is_short & (state[4] < most_iterations)

        energy = jnp.sum(right**2 / (1 + ridge), axis=1, keepdims=True)
        first = jnp.zeros_like(right), right, right / (1 + ridge), energy, 0
        found, *_, count = jax.lax.while_loop(is_unfinished, iterate, first)
        return found, 2 * len(right) * count

    def run(data):
        def step(state, key):
            signs = jax.random.rademacher(key, (probes, task.operator.atoms), float)
            found, count = solve(task.noise / state[0], jnp.vstack([backward(data), signs]))
            variance = task.noise * jnp.maximum(jnp.mean(signs * found[1:], axis=0), 0)
            return (found[0] ** 2 + variance + 1e-30, found[0]), count

        ones, keys = jnp.ones(task.operator.atoms), jax.random.split(jax.random.key(0), steps)
        (_, mean), counts = jax.lax.scan(step, (ones, ones), keys)
        return mean, counts.sum()

    return partial(jax.jit(run).lower(task.data).compile(), task.data)


def lasso(task, iterations=2000):
    """The error and the time of PyLops's FISTA, at the best of penalties that fall by halves."""
    import pylops

    forward, backward = ((lambda x, f=f: np.array(f(x))) for f in map(jax.jit, products(task)))
    shape = len(task.data), task.operator.atoms
    operator = pylops.FunctionOperator(forward, backward, *shape, dtype="float32")
    largest = np.abs((operator.H @ operator).eigs(1, symmetric=True, tol=1e-2)[0])
    unit = task.noise**0.5 * np.linalg.norm(forward(np.eye(1, shape[1], shape[1] - 1, "f")[0]))
    options = {
        "niter": iterations,
        "alpha": 0.98 / largest,
        "tol": 1e-5 * np.linalg.norm(task.truth),
    }
    runs = []
    for penalty in unit * 2.0 ** np.arange(5, -4, -1):
        found, seconds = timed(
            pylops.optimization.sparsity.fista, operator, task.data, eps=penalty, **options
        )
        runs.append((task.error(found[0]), seconds))
        if runs[-1] != min(runs):
            break
    return min(runs)


def beside_peers(names, is_alone):
    header(
        "problem",
        "jaxsbl",
        "first call",
        "error",
        "CoFEM",
        "its products",
        "its error",
        "ratio",
        "ℓ1",
        "its error",
    )
    for name in names:
        task = PROBLEMS[name](generator())
        first, (found, seconds) = timed(ours, task)[1], timed(ours, task)
        cells = name, duration(seconds), duration(first), f"{task.error(found.mean):.1f} dB"
        if not is_alone:
            (mean, count), theirs = timed(cofem(task))
            cells += (
                duration(theirs),
                f"{count:,}",
                f"{task.error(mean):.1f} dB",
                f"{theirs / seconds:.1f}x",
            )
            error, theirs = lasso(task)
            cells += duration(theirs), f"{error:.1f} dB"
        row(*cells)


def at_scale(atoms):
    """The warm time, the error, and the peak memory of the process."""
    task = transforms.cosines(generator(), atoms)
    ours(task)
    found, seconds = timed(ours, task)
    return seconds, task.error(found.mean), memory("VmHWM")


def scaling():
    header("atoms", "time", "for each atom", "error", "peak memory of the process")
    for atoms in 400_000, 4_000_000:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, error, peak = pool.apply(at_scale, (atoms,))
        row(
            f"{atoms:,}",
            duration(seconds),
            duration(seconds / atoms),
            f"{error:.1f} dB",
            f"{peak / 1e9:.2f} GB",
        )


def beside_dense(trials):
    """At sizes that would be made dense, so the limit on those is lifted for the operator."""
    jaxsbl.model.transform._MOST_ENTRIES = 0
    header(
        "problem",
        "median loss",
        "error of all trials",
        "dense",
        "3 dB worse, better",
        "covered",
        "dense",
    )
    for name, make in SMALL_PROBLEMS.items():
        errors, covered = [], []
        for trial in range(trials):
            task = make(generator(1000 * trial))
            matrix = jax.vmap(task.operator.function, out_axes=1)(
                np.eye(len(task.truth), dtype="f")
            )
            both = ours(task), ours(task._replace(operator=matrix))
            errors.append([task.error(found.mean) for found in both])
            covered.append([coverage(task, found) for found in both])
        losses = -np.diff(errors)
        pooled = 10 * np.log10(np.mean(10 ** (np.array(errors) / 10), axis=0))
        row(
            name,
            f"{np.median(losses):.2f} dB",
            *(f"{error:.1f} dB" for error in pooled),
            f"{np.sum(losses > 3)}, {np.sum(losses < -3)}",
            *(f"{share:.1%}" for share in np.mean(covered, axis=0)),
        )


def coverage(task, found):
    """The share of the kept atoms whose truth is in their 95% interval, or disc if complex."""
    kept = np.asarray(found.variance) > 0
    squares = (
        np.abs(np.asarray(found.mean) - task.truth)[kept] ** 2 / np.asarray(found.variance)[kept]
    )
    return np.mean(squares < (np.log(20) if np.iscomplexobj(task.truth) else 1.96**2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "match", nargs="?", default="", help="run only problems with this in their name"
    )
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--scaling", action="store_true", help="time 400,000 and 4 million atoms")
    parser.add_argument("--dense", type=int, metavar="TRIALS", help="compare with the dense fit")
    options = parser.parse_args()
    if options.scaling:
        scaling()
    elif options.dense:
        beside_dense(options.dense)
    else:
        beside_peers([name for name in PROBLEMS if options.match in name], options.alone)


if __name__ == "__main__":
    main()
