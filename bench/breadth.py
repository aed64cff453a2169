"""Every feature through every interface, first call and warm, beside a peer or plain NumPy."""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import ARDRegression
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

import jaxsbl
from bench import baselines, problems
from bench.timing import duration, header, row, timed, warm
from jaxsbl import EM, KCSBL, PCSBL, Blocks, Clusters, Convex, MacKay, Temporal, doa
from jaxsbl.regression import RVR
from tests import reference


class Case(NamedTuple):
    """``ours`` and ``peer`` take the arguments. ``judge`` scores a result, lower being better."""

    ours: Callable
    args: tuple
    peer: Callable | None = None
    peer_name: str = ""
    judge: Callable | None = None
    transforms: bool = False


def single(*arrays):
    return tuple(np.asarray(x, np.complex64 if np.iscomplexobj(x) else np.float32) for x in arrays)


def fitting(*shape, complex_=False, snr=15, transforms=False, **options):
    dictionary, data, noise = problems.sparse(problems.generator(), *shape, snr, complex_)
    size = options["prior"].size if "prior" in options else 1
    options = {"noise": noise} | options
    return Case(
        lambda a, y: jaxsbl.fit(a, y, **options).gamma,
        single(dictionary, data),
        lambda a, y: baselines.mackay(a, y, noise, size),
        "NumPy MacKay",
        None
        if options.keys() & {"prune"} or options["noise"] is None
        else lambda gamma: reference.cost(dictionary, data, gamma, noise, size),
        transforms,
    )


def classical(solver, dictionary, data, noise, size=1, rho=0.0):
    """Beside as many steps of the same algorithm in NumPy, which reach the same cost."""
    options = {"noise": noise, "prior": Blocks(size, rho), "solver": solver}
    steps = int(jaxsbl.fit(dictionary, data, **options).steps)
    jax.clear_caches()
    name, (folded,) = type(solver).__name__, single(reference.fold(dictionary, size, rho))

    def peer(dictionary, data):
        if name in baselines.RULES:
            return baselines.iterate(name, folded, data, noise, size, steps)
        return baselines.split_em(dictionary, data, noise, size, rho, steps)

    return Case(
        lambda a, y: jaxsbl.fit(a, y, **options).gamma,
        single(dictionary, data),
        peer,
        f"NumPy {name}",
        lambda gamma: reference.cost(dictionary, data, gamma, noise, size, rho),
    )


def on_atoms(solver):
    return classical(solver, *problems.sparse(problems.generator(), 14, 90, 3, 25, 15, True))


def on_blocks(solver, rho):
    return classical(solver, *problems.slides(problems.generator())[:3], 8, rho)


def applying(function, baseline, sensors, atoms):
    """A function of a dictionary, data and a fit."""
    dictionary, data, noise = problems.sparse(
        problems.generator(), sensors, atoms, 4, 2 * sensors, 10
    )
    fit = jaxsbl.fit(dictionary, data, noise=noise)
    gamma = np.asarray(fit.gamma)
    return Case(
        lambda a, y: function(a, y, fit),
        single(dictionary, data),
        lambda a, y: baseline(a, y, gamma, float(noise)),
        "NumPy",
        transforms=atoms < 1000,
    )


def regression(features, targets, truth, peer, peer_name):
    def ours(features, targets):
        return features @ jaxsbl.posterior(features, targets, jaxsbl.fit(features, targets)).mean

    def judge(prediction):
        return np.linalg.norm(prediction - truth) / np.linalg.norm(truth)

    return Case(ours, (features, targets), peer, peer_name, judge, transforms=len(targets) == 400)


def ard(samples, count, relevant):
    rng = problems.generator()
    features = problems.gaussian(rng, (samples, count))
    truth = features[:, :relevant] @ problems.gaussian(rng, relevant)

    def peer(features, targets):
        return ARDRegression(fit_intercept=False).fit(features, targets).predict(features)

    return regression(features, problems.add_noise(rng, truth, 20)[0], truth, peer, "ARDRegression")


def kernel(points, width, function, deviation):
    import fastrvm

    truth, features = function(points), problems.gaussian_kernel(points, width)
    targets = truth + deviation * problems.gaussian(problems.generator(), len(points))

    def peer(_, targets):
        return fastrvm.RVR(gamma=width**-2).fit(points, targets).predict(points)

    return regression(features, targets, truth, peer, "fastrvm")


def sinc():
    return kernel(np.linspace(-10, 10, 400)[:, None], 3.0, lambda x: np.sinc(x[:, 0] / np.pi), 0.1)


def ripples():
    points = problems.generator(1).uniform(-3, 3, (1500, 2))
    return kernel(points, 1.0, lambda x: np.cos(2 * np.linalg.norm(x, axis=1)), 0.2)


def structured(prior, dictionary, data, noise, *_):
    """Beside a fit with the plain prior."""

    def with_prior(prior):
        return lambda a, y: jaxsbl.fit(a, y, noise=noise, prior=prior).gamma

    return Case(with_prior(prior), single(dictionary, data), with_prior(None), "the plain prior")


def searches():
    """Choose among five kernel widths by 5-fold cross-validation on 1,000 samples, and refit."""
    import fastrvm

    header("a search, compiling included", "jaxsbl", "again", "fastrvm", "R²: ours, fastrvm's")
    rng = problems.generator()
    points = rng.uniform(-3, 3, (1000, 2))
    targets = np.cos(2 * np.linalg.norm(points, axis=1)) + 0.2 * problems.gaussian(rng, 1000)
    grid = {"gamma": [0.03, 0.1, 0.3, 1.0, 3.0]}
    models = RVR(), RVR(), fastrvm.RVR(fit_intercept=True)
    found, times = zip(
        *(timed(GridSearchCV(m, grid).fit, points, targets) for m in models), strict=True
    )
    scores = ", ".join(f"{search.best_score_:.4f}" for search in found[1:])
    row("ripples in a plane", *map(duration, times), scores)


def locating(positions, elevation):
    data = doa.simulate(
        jax.random.key(problems.SEED), positions, [-31.3, 12.7, 48.1], elevation, snapshots=100
    )
    return Case(
        lambda y: jnp.nan_to_num(doa.locate(y, positions).azimuth),
        (data,),
        transforms=len(positions) < 20,
    )


def smoothing():
    rng = problems.generator()
    args = single(problems.gaussian(rng, (64, 40, 24)), problems.gaussian(rng, (64, 40)))
    return Case(
        lambda a, t: jaxsbl.kalman_smoother(a, t, np.ones(24), 0.9, 0.1).mean, args, transforms=True
    )


APPLIED = {
    "posterior": (lambda a, y, fit: jaxsbl.posterior(a, y, fit).mean, baselines.posterior),
    "cost": (lambda a, y, fit: jaxsbl.cost(a, y, fit.gamma, fit.noise), baselines.cost),
    "rvm_nu": (lambda a, y, fit: jaxsbl.rvm_nu(a, y, fit).power, baselines.rvm_nu),
    "mvab": (lambda a, y, fit: jaxsbl.mvab(a, y, noise=fit.noise).power, baselines.mvab),
    "music": (lambda a, y, fit: jaxsbl.music(a, y, 4), baselines.music),
}
# A fit's name gives sensors x atoms, then its snapshots and true sources.
CASES = {
    "fit 14 x 90, 25, 3": lambda: fitting(14, 90, 3, 25, complex_=True, transforms=True),
    "fit 14 x 90, 25, 3, noise estimated": lambda: fitting(
        14, 90, 3, 25, complex_=True, noise=None
    ),
    "fit 50 x 700, 1, 6": lambda: fitting(50, 700, 6, 1, transforms=True),
    "fit 50 x 700, 1, 6, noise estimated": lambda: fitting(50, 700, 6, 1, noise=None),
    "fit 50 x 700, 1, 6, pruned": lambda: fitting(50, 700, 6, 1, prune=True),
    "fit 48 x 600, 10, 4, blocks of 4": lambda: fitting(48, 600, 4, 10, prior=Blocks(4)),
    "fit 32 x 500, 100,000, 5": lambda: fitting(32, 500, 5, 100_000, complex_=True),
    "fit 100 x 3,000, 2,000, 1,000": lambda: fitting(100, 3000, 1000, 2000),
    "fit 1,000 x 5,000, 50, 20": lambda: fitting(1000, 5000, 20, 50),
    "fit 275 x 100,000 complex, 200, 5": lambda: fitting(
        275, 100_000, 5, 200, complex_=True
    )._replace(peer=None, judge=None),
    "Clusters 110 x 300, five runs": lambda: structured(
        Clusters(), *problems.runs(problems.generator())
    ),
    "Temporal 110 x 300, 100, 15": lambda: structured(
        Temporal(), *problems.slow_sources(problems.generator(), 100)
    ),
    "MacKay 14 x 90": lambda: on_atoms(MacKay()),
    "Convex 14 x 90": lambda: on_atoms(Convex()),
    "EM 100 x 256": lambda: on_blocks(EM(), 0.9),
    "PCSBL 100 x 256": lambda: on_blocks(PCSBL(), 0.0),
    "KCSBL 100 x 256": lambda: on_blocks(KCSBL(), 0.9),
    "regression 150 x 400": lambda: ard(150, 400, 12),
    "regression 400 x 20": lambda: ard(400, 20, 6),
    "regression 5,000 x 200": lambda: ard(5000, 200, 70),
    "regression on a 400 x 400 kernel": sinc,
    "regression on a 1,500 x 1,500 kernel": ripples,
    **{
        f"{name} {sensors} x {atoms:,}": lambda pair=pair, shape=(sensors, atoms): applying(
            *pair, *shape
        )
        for name, pair in APPLIED.items()
        for sensors, atoms in ((24, 500), (200, 40_000))
    },
    "kalman_smoother, 64 steps of 24": smoothing,
    "locate, 12 on a line": lambda: locating(doa.ula(12), 0.0),
    "locate, 8 x 8 on a plane": lambda: locating(doa.rectangular(8, 8), 40.0),
}


def first_and_warm(function, args, trials=1):
    """The result, the warm time, and both times as text."""
    result, first = timed(function, *args)
    later = (
        warm(function, *args, seconds=0.3) / trials
        if first < 9
        else timed(function, *args)[1] / trials
    )
    return result, later, f"{duration(later)} ({first:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
    only = parser.parse_args().only or [""]
    warnings.simplefilter("error", jaxsbl.ConvergenceWarning)
    header(
        "warm (first call, s)",
        "direct",
        "jit",
        "vmap, each of 32",
        "grad",
        "peer",
        "ratio",
        "ours, peer's quality",
    )
    for name, build in CASES.items():
        if not any(part in name for part in only):
            continue
        ours, args, peer, peer_name, judge, transforms = build()
        result, seconds, direct = first_and_warm(ours, args)
        cells = [""] * 6
        if transforms:
            *shared, last = jax.device_put(args)
            mapped = jax.vmap(ours, (*[None] * len(shared), 0))
            gradient = jax.grad(lambda *x, ours=ours: jnp.sum(jnp.abs(ours(*x)) ** 2))
            cells[0] = first_and_warm(jax.jit(ours), (*shared, last))[2]
            cells[1] = first_and_warm(jax.jit(mapped), (*shared, jnp.stack([last] * 32)), 32)[2]
            cells[2] = first_and_warm(jax.jit(gradient), (*shared, last))[2]
        if peer:
            theirs, slower = timed(peer, *args)
            if slower < 1 or peer_name == "the plain prior":
                with threadpool_limits(1):
                    slower = warm(peer, *args, seconds=0.2)
                slower = min(slower, warm(peer, *args, seconds=0.2))
            cells[3:5] = f"{peer_name}, {duration(slower)}", f"{slower / seconds:.2g}x"
            if peer_name == "NumPy" and transforms:
                with threadpool_limits(1):
                    cells[3] += f"; under jit, {duration(warm(jax.jit(peer), *args, seconds=0.2))}"
            cells[5] = f"{judge(result):.6g}, {judge(theirs):.6g}" if judge else ""
        row(name, direct, *cells)
    if any(part in "search" for part in only):
        searches()


if __name__ == "__main__":
    main()
