"""Every feature through every interface, first call and warm, beside a peer or plain NumPy."""

import argparse
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

import jaxsbl
from bench import baselines, cases, problems
from bench.cases import fitting, structured, tracking
from bench.problems import generator, slides
from bench.recordings import RECORDINGS
from bench.timing import duration, header, row, timed, warm
from jaxsbl import (
    EM,
    KCSBL,
    PCSBL,
    Blocks,
    Clusters,
    Convex,
    ImpulsiveNoise,
    MacKay,
    ScaledNoise,
    SensorNoise,
    Temporal,
    doa,
)
from jaxsbl.regression import RVR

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
    "Blocks 100 x 256, ρ learned": lambda: structured(Blocks(8, None), *slides(generator())),
    "Blocks 110 x 300, of 3 to 17": lambda: structured(
        Blocks(problems.UNEQUAL), *problems.unequal_blocks(generator()), transforms=True
    ),
    "Blocks 70 x 240, complex ρ learned": lambda: structured(
        Blocks(6, None), *problems.equal_blocks(generator(), 0.8j)
    ),
    "Blocks 70 x 240, C given": lambda: structured(
        Blocks(6, problems.ar1(6, -0.7)), *problems.equal_blocks(generator(), -0.7)
    ),
    "Clusters 110 x 300, five runs": lambda: structured(
        Clusters(), *problems.runs(generator()), transforms=True
    ),
    "Clusters 310 x 900, nine runs, noise estimated": lambda: structured(
        Clusters(), *problems.runs(generator(), 9, atoms=900, sensors=310), is_told=False
    ),
    "Temporal 30 x 130, 20, 5, ρ given": lambda: structured(
        Temporal(0.95), *problems.slow_sources(generator(), 20, 5, shape=(30, 130)), transforms=True
    ),
    "Temporal 110 x 300, 100, 15": lambda: structured(
        Temporal(), *problems.slow_sources(generator(), 100)
    ),
    **{
        f"{model.__name__} {shape[0]} x {shape[1]:,}, {shape[3]}, {shape[2]}": partial(
            cases.noisy, model, *shape, transforms=shape[0] < 50
        )
        for model in (ScaledNoise, SensorNoise, ImpulsiveNoise)
        for shape in ((22, 140, 4, 70), (130, 1700, 14, 300))
    },
    "init=fit 70 x 430, 3, 9": lambda: cases.continued(70, 430, 9, 3, is_told=True),
    "init=fit 70 x 430, 3, 9, noise estimated": lambda: cases.continued(
        70, 430, 9, 3, is_told=False
    ),
    "MacKay 14 x 90": lambda: cases.on_atoms(MacKay()),
    "Convex 14 x 90": lambda: cases.on_atoms(Convex()),
    "EM 100 x 256": lambda: cases.on_blocks(EM(), 0.9),
    "PCSBL 100 x 256": lambda: cases.on_blocks(PCSBL(), 0.0),
    "KCSBL 100 x 256": lambda: cases.on_blocks(KCSBL(), 0.9),
    "regression 150 x 400": lambda: cases.ard(150, 400, 12),
    "regression 400 x 20": lambda: cases.ard(400, 20, 6),
    "regression 5,000 x 200": lambda: cases.ard(5000, 200, 70),
    "regression on a 400 x 400 kernel": cases.sinc,
    "regression on a 1,500 x 1,500 kernel": cases.ripples,
    "RVR on 700 samples of 2, RBF": lambda: cases.estimator(700, 2, kernel=True),
    "RVR on 900 samples of 60, no kernel": lambda: cases.estimator(900, 60, kernel=False),
    **{
        f"{name} {sensors} x {atoms:,}": lambda pair=pair, shape=(sensors, atoms): cases.applying(
            *pair, *shape
        )
        for name, pair in APPLIED.items()
        for sensors, atoms in ((24, 500), (200, 40_000))
    },
    **{
        f"{method} {sensors} x {atoms:,}": partial(cases.uncertain, method, sensors, atoms)
        for method in ("predict", "sample")
        for sensors, atoms in ((45, 350), (260, 21_000))
    },
    "kalman_smoother, 64 steps of 24": partial(tracking, jaxsbl.kalman_smoother, 64, 40, 24),
    "kalman_filter, 300 steps of 9": partial(tracking, jaxsbl.kalman_filter, 300, 5, 9),
    "kalman_filter, 50 steps of 170": partial(tracking, jaxsbl.kalman_filter, 50, 60, 170),
    "locate, 12 on a line": lambda: cases.locating(doa.ula(12)),
    "locate, 8 x 8 on a plane": lambda: cases.locating(doa.rectangular(8, 8), 40.0),
    "locate, 14 on a line, manifold": lambda: cases.with_coupling(14),
    "locate, 21 on a line, distance": lambda: cases.in_near_field(21),
    "locate, 14 on a line, init": lambda: cases.locating(doa.ula(14), is_continued=True),
    "locate_wideband, 3 s on 7 microphones": lambda: cases.recorded(7, 3),
}
if RECORDINGS.is_dir():
    CASES |= {f"meeg.{name}": partial(cases.imaging, name) for name in ("gamma_map", "make_rvm")}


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


def first_and_warm(function, args, trials=1):
    """The result, the warm time, and both times as text."""
    result, first = timed(function, *args)
    later = (
        warm(function, *args, seconds=0.3) / trials
        if first < 9
        else timed(function, *args)[1] / trials
    )
    return result, later, f"{duration(later)} ({first:.1f})"


def squared_norm(result):
    """Of an array, or of a fit's γ: something to differentiate."""
    return jnp.sum(jnp.abs(getattr(result, "gamma", result)) ** 2)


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
        ours, args, peer, peer_name, judge, transforms, peer_compiles = build()
        result, seconds, direct = first_and_warm(ours, args)
        cells = [""] * 6
        if transforms:
            *shared, last = jax.device_put(args)
            mapped = jax.vmap(ours, (*[None] * len(shared), 0))
            gradient = jax.grad(lambda *x, ours=ours: squared_norm(ours(*x)))
            cells[0] = first_and_warm(jax.jit(ours), (*shared, last))[2]
            cells[1] = first_and_warm(jax.jit(mapped), (*shared, jnp.stack([last] * 32)), 32)[2]
            cells[2] = first_and_warm(jax.jit(gradient), (*shared, last))[2]
        if peer:
            theirs, slower = timed(peer, *args)
            if slower < 1 or peer_compiles:
                with threadpool_limits(1):
                    slower = warm(peer, *args, seconds=0.2)
                slower = min(slower, warm(peer, *args, seconds=0.2))
            cells[3:5] = f"{peer_name}, {duration(slower)}", f"{slower / seconds:.2g}x"
            if peer_name == "NumPy" and transforms:
                with threadpool_limits(1):
                    cells[3] += f"; under jit, {duration(warm(jax.jit(peer), *args, seconds=0.2))}"
        if judge:
            cells[5] = ", ".join(
                f"{judge(x):.6g}" for x in ([result, theirs] if peer else [result])
            )
        row(name, direct, *cells)
    if any(part in "search" for part in only):
        searches()


if __name__ == "__main__":
    main()
