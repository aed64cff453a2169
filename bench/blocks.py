"""Block-sparse recovery: speed on the slides' problem, the other priors, and accuracy curves."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.io import loadmat

import jaxsbl
from bench import problems
from bench.recordings import RECORDINGS
from bench.timing import duration, header, row, timed, warm
from jaxsbl import KCSBL, PCSBL, Blocks, Clusters, Temporal, plot
from tests import reference

# The classical solvers get a budget of steps, as on the slides.
METHODS = {
    "SBL": {},
    "PC-SBL, 50 steps": {"prior": Blocks(8), "solver": PCSBL(max_steps=50)},
    "KC-SBL, 50 steps": {"prior": Blocks(8, 0.9), "solver": KCSBL(max_steps=50)},
    "KC-SBL, 50 steps of 5": {
        "prior": Blocks(8, 0.9),
        "solver": KCSBL(max_steps=50, inner_steps=5),
    },
    "default, ρ learned": {"prior": Blocks(8, None)},
    "default, ρ learned, pruned": {"prior": Blocks(8, None), "prune": True},
}
TIMED = {
    "Newton, ρ = 0": {"prior": Blocks(8)},
    "Newton, ρ given": {"prior": Blocks(8, 0.9)},
    "Newton, ρ learned": {"prior": Blocks(8, None)},
    "Newton, ρ learned, pruned": {"prior": Blocks(8, None), "prune": True},
    "Newton, ρ and noise learned, pruned": {"prior": Blocks(8, None), "prune": True, "noise": None},
    "PCSBL": {"prior": Blocks(8), "solver": PCSBL()},
    "KCSBL": {"prior": Blocks(8, 0.9), "solver": KCSBL()},
    "KCSBL, 3 inner steps": {"prior": Blocks(8, 0.9), "solver": KCSBL(inner_steps=3)},
}


def draw(trials, **scene):
    rng = problems.generator()
    return [
        np.array(x)
        for x in zip(*(problems.slides(rng, **scene) for _ in range(trials)), strict=True)
    ]


def oracle(*trials):
    return np.array(
        [
            reference.posterior(a, y, x.reshape(32, 8).any(axis=1), noise, 8, 0.9)[0]
            for a, y, noise, x in zip(*trials, strict=True)
        ]
    )


def errors(means, signals):
    return np.linalg.norm(means - signals, axis=1) / np.linalg.norm(signals, axis=1)


def nmse(means, signals):
    return f"{10 * np.log10(np.mean(errors(means, signals) ** 2)):.2f} dB"


def speed(peer):
    dictionaries, data, noises, signals = trials = draw(40)
    header("solver", "a direct fit", "steps", "NMSE")
    row("oracle", "", "", nmse(oracle(*trials), signals))
    if peer:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("in.npz", "out.npz")]
            np.savez(paths[0], dictionary=dictionaries, data=data, noise=noises, size=8)
            subprocess.run(
                [peer, Path(__file__).with_name("cr_sparse_peer.py"), *paths], check=True
            )
            theirs = np.load(paths[1])
            row("cr-sparse", duration(theirs["seconds"]), "", nmse(theirs["means"], signals))
    for name, options in TIMED.items():
        cases = list(zip(dictionaries, data, noises, strict=True))
        fits, times = zip(
            *(timed(jaxsbl.fit, a, y, **{"noise": n} | options) for a, y, n in cases), strict=True
        )
        means = [
            jaxsbl.posterior(a, y, fit).mean for (a, y, _), fit in zip(cases, fits, strict=True)
        ]
        row(
            name,
            duration(np.median(times[1:])),
            np.median([f.steps for f in fits]),
            nmse(np.array(means), signals),
        )


def scaling():
    header("block length", "an inner step of KCSBL", "scratch memory of a step")
    for size in (8, 16, 32, 64, 128, 256):
        dictionary, data, noise, _ = problems.slides(problems.generator(), size=size)
        state = KCSBL().init(dictionary, data, noise, Blocks(size, 0.9))
        steps = {k: jax.jit(KCSBL(inner_steps=k).step).lower(state).compile() for k in (2, 12)}
        each = (warm(steps[12], state, seconds=0.3) - warm(steps[2], state, seconds=0.3)) / 10
        row(
            size, duration(each), f"{steps[12].memory_analysis().temp_size_in_bytes / 2**20:.1f} MB"
        )


def solved(cases, **options):
    """The posterior means of some problems, with the noise given, and the median time of a fit."""
    fits, times = zip(
        *(timed(jaxsbl.fit, a, y, noise=n, **options) for a, y, n, *_ in cases), strict=True
    )
    means = [jaxsbl.posterior(*case[:2], fit).mean for case, fit in zip(cases, fits, strict=True)]
    return means, np.median(times[1:])


def priors():
    """Each prior's error and time, beside the plain prior's and a reference's."""
    rng = problems.generator()
    header("110 x 300 at 20 dB, pruned", "NMSE", "plain prior", "reference", "a fit", "plain fits")

    def compare(name, cases, prior, reference_name, expected=None, prune=True):
        signals = [case[3] for case in cases]
        (means, seconds), (plain, quick) = (
            solved(cases, prior=p, prune=prune) for p in (prior, None)
        )
        cells = [f"{problems.nmse(x, signals):.2f} dB" for x in (means, plain)]
        if reference_name:
            expected = expected or [case[4] for case in cases]
            reference_name += f", {problems.nmse(expected, signals):.2f} dB"
        row(name, *cells, reference_name, duration(seconds), f"{seconds / quick:.1f}")

    cases = [problems.unequal_blocks(rng) for _ in range(40)]
    compare("Blocks of 3 to 17", cases, Blocks(problems.UNEQUAL), "oracle")
    cases = [problems.runs(rng) for _ in range(100)]
    compare("Clusters, five runs of 5 to 15", cases, Clusters(), "oracle")
    cases = [problems.runs(rng, 15, 1, 1) for _ in range(40)]
    compare("Clusters, 15 isolated atoms", cases, Clusters(), "oracle")
    cases = [problems.slow_sources(rng, 4, 35) for _ in range(10)]
    wide = [(np.kron(a, np.eye(4)), y.ravel(), n) for a, y, n, _ in cases]
    expected = [mean.reshape(-1, 4) for mean in solved(wide, prior=Blocks(4, None), prune=True)[0]]
    compare("Temporal, 4 snapshots of 35 atoms", cases, Temporal(), "expanded", expected)
    cases = [problems.slow_sources(rng, 100) for _ in range(10)]
    compare("Temporal, 100 snapshots of 15 atoms", cases, Temporal(), "")
    compare("the same, not pruned", cases, Temporal(), "", prune=False)


def continuing():
    header("110 x 300, 15 atoms, changed by a tenth of the noise", "fresh", "continued", "share")
    rng = problems.generator()
    cases = [problems.sparse(rng, 110, 300, 15, 1, 20) for _ in range(20)]
    for name, is_told, prune in (
        ("noise estimated", False, False),
        ("noise given", True, False),
        ("noise given, pruned", True, True),
    ):
        times = []
        for dictionary, data, noise in cases:
            options = {"noise": noise if is_told else None, "prune": prune}
            earlier = jaxsbl.fit(dictionary, data, **options)
            changed = data + 0.1 * noise**0.5 * problems.gaussian(rng, data.shape)
            times.append(
                [
                    timed(jaxsbl.fit, dictionary, changed, init=x, **options)[1]
                    for x in (None, earlier)
                ]
            )
        fresh, continued = np.median(times[1:], axis=0)
        row(name, duration(fresh), duration(continued), f"{continued / fresh:.2f}")


def ecg():
    header("the ECG in cosines and pulses, noise estimated", "error")
    recording = loadmat(RECORDINGS / "ecg" / "100_t0000s.mat")
    (dictionaries, data, windows), basis = problems.ecg_problems(recording), problems.ecg_basis()
    cases = [(a @ basis, y, None) for a, y in zip(dictionaries, data, strict=True)]
    for name, prior in ("Clusters()", Clusters()), ("Blocks(16)", Blocks(16)):
        missed = np.array(solved(cases, prior=prior)[0]) @ basis.T - windows
        row(name, f"{np.linalg.norm(missed) / np.linalg.norm(windows):.2%}")


def curves(path, count):
    def recover(options):
        def one(dictionary, data, noise):
            fit = jaxsbl.fit(dictionary, data, noise=noise, **options)
            return jaxsbl.posterior(dictionary, data, fit).mean

        run = jax.jit(jax.vmap(one))
        return lambda *trials: np.asarray(run(*trials[:3]))

    def strongest(signals):
        return np.sort(np.argsort(np.linalg.norm(signals.reshape(-1, 32, 8), axis=2))[:, -5:])

    figure = Figure(figsize=(11, 7.5), layout="constrained")
    methods = {name: recover(options) for name, options in METHODS.items()} | {"oracle": oracle}
    sweeps = (
        ("snr", "SNR (dB), with 100 measurements", [0, 10, 20, 30]),
        ("measurements", "measurements, at 20 dB", [40, 60, 100]),
    )
    for (top, bottom), (key, xlabel, values) in zip(figure.subplots(2, 2).T, sweeps, strict=True):
        sets = [draw(count, **{key: value}) for value in values]
        for name, method in methods.items():
            pairs = [(method(*trials), trials[3]) for trials in sets]
            plot.error_curve(
                values,
                [errors(*pair) for pair in pairs],
                xlabel=xlabel,
                ylabel="√NMSE",
                label=name,
                ax=top,
            )
            rates = [np.all(strongest(a) == strongest(b), axis=1).mean() for a, b in pairs]
            bottom.plot(values, rates, marker=".")
        top.get_legend().remove()
        bottom.set(xlabel=xlabel, ylabel="trials with the 5 strongest blocks right")
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", help="a Python with cr-sparse 0.4, jax and jaxlib 0.4.18, numpy<2, scipy<1.12"
    )
    parser.add_argument("--curves", metavar="PNG", help="draw the curves instead")
    parser.add_argument("--trials", type=int, default=30, help="for each point of a curve")
    parser.add_argument("--priors", action="store_true", help="measure the other priors instead")
    options = parser.parse_args()
    if options.curves:
        curves(options.curves, options.trials)
    elif options.priors:
        priors()
        continuing()
        if RECORDINGS.is_dir():
            ecg()
    else:
        speed(options.peer)
        scaling()
