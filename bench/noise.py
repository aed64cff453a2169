"""Map what an unknown noise costs, beside the same fit told the noise."""

import argparse
import itertools

import numpy as np
from scipy.signal import butter, lfilter

import jaxsbl
from bench.problems import GRID, add_noise, gaussian, generator, line_array
from bench.timing import header, row, timed

SHAPES = (12, 60), (40, 100), (48, 48), (100, 256), (200, 100)
SNAPSHOTS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 31, 32, 48, 64, 128, 300
SNRS = 0, 10, 20, 40, 60
# Shares of the limit of recovery.
SPARSITIES = 0.15, 0.5, 1.0
# The fit that is told the noise counts as recovering the signal below this error, in dB.
RECOVERED = -10


def limit_of_recovery(sensors, atoms, snapshots):
    """About the most atoms that a fit without noise finds. More snapshots raise it."""
    one = sensors / (1.9 + np.log(max(atoms / sensors, 1)))
    return min(one + (0.8 * sensors - one) * (1 - snapshots**-0.5), 0.6 * atoms)


def error(dictionary, data, fit, truth):
    """Of the posterior mean, in dB."""
    mean = np.asarray(jaxsbl.posterior(dictionary, data, fit).mean)
    return 10 * np.log10(np.sum((mean - truth) ** 2) / np.sum(truth**2))


def trial(rng, sensors, atoms, snapshots, used, snr, is_binary):
    """The errors when told and when not, the noise over the truth, and the ratio of the times."""
    dictionary, truth = gaussian(rng, (sensors, atoms)), np.zeros((atoms, snapshots))
    amplitudes = gaussian(rng, (used, snapshots))
    truth[rng.choice(atoms, used, replace=False)] = np.sign(amplitudes) if is_binary else amplitudes
    data, noise = add_noise(rng, dictionary @ truth, snr)
    told, quick = timed(jaxsbl.fit, dictionary, data, noise=noise)
    found, slow = timed(jaxsbl.fit, dictionary, data)
    errors = (error(dictionary, data, fit, truth) for fit in (told, found))
    return *errors, float(found.noise) / noise, slow / quick


def accuracy(rng, snapshot_counts, trials):
    header(
        "shape",
        "cells",
        "within 0.5 dB",
        "within 1.5 dB",
        "worst loss",
        "recovered",
        "noise within 20%",
        "median time",
    )
    failures = []
    for shape in SHAPES:
        medians = []
        for snapshots, sparsity, snr, is_binary in itertools.product(
            snapshot_counts, SPARSITIES, SNRS, (False, True)
        ):
            used = max(1, round(sparsity * limit_of_recovery(*shape, snapshots)))
            cell = *shape, snapshots, used, snr, is_binary
            results = np.array([trial(rng, *cell) for _ in range(trials)])
            told, _, ratio, time = np.median(results, axis=0)
            loss = np.median(results[:, 1] - results[:, 0])
            medians.append((loss, told < RECOVERED, abs(ratio - 1) < 0.2, time))
            if loss > 1.5 or (told < RECOVERED and abs(ratio - 1) >= 0.2):
                failures.append((*cell, f"{told:.1f} dB", f"{loss:+.1f} dB", f"{ratio:.2f}"))
        loss, recovered, is_close, time = np.transpose(medians)
        counts = len(loss), np.sum(loss < 0.5), np.sum(loss < 1.5)
        close = f"{recovered.sum():.0f}", f"{np.sum(recovered * is_close):.0f}"
        row(
            f"{shape[0]} x {shape[1]}",
            *counts,
            f"{loss.max():.1f} dB",
            *close,
            f"{np.median(time):.1f} fits",
        )

    header("sensors", "atoms", "snapshots", "used", "SNR", "±1", "told", "loss", "noise over truth")
    for failure in failures:
        row(*failure)


def false_alarms(rng, trials):
    cutoffs = 1, 0.3, 0.05
    header("pure noise", "snapshots", *(f"cut-off {cutoff} of Nyquist" for cutoff in cutoffs))
    dictionaries = [line_array(10, GRID), *(gaussian(rng, shape) for shape in SHAPES[1:3])]
    for dictionary, snapshots in itertools.product(dictionaries, (1, 30, 200)):

        def keeps_any(cutoff, dictionary=dictionary, snapshots=snapshots):
            noise = gaussian(rng, (len(dictionary), 300 + snapshots), np.iscomplexobj(dictionary))
            noise = noise if cutoff == 1 else lfilter(*butter(4, cutoff), noise)
            return np.any(jaxsbl.fit(dictionary, noise[:, 300:], prune=True).gamma)

        shares = [np.mean([keeps_any(cutoff) for _ in range(trials)]) for cutoff in cutoffs]
        row(" x ".join(map(str, dictionary.shape)), snapshots, *(f"{x:.1%}" for x in shares))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snapshots", type=int, nargs="+", default=SNAPSHOTS)
    parser.add_argument("--trials", type=int, default=15)
    options, rng = parser.parse_args(), generator()
    accuracy(rng, options.snapshots, options.trials)
    false_alarms(rng, 200)


if __name__ == "__main__":
    main()
