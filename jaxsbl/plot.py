"""Plots. Each function draws on ``ax``, or else on the current axes, and returns the axes.

Labels are shown as typed: a dollar sign or a leading underscore has no special meaning. The
masked entries of a masked array are missing values, like NaN.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

# A sparse spectrum is mostly exact zeros, which are drawn this far below its peak.
_FLOOR_DB = 40


def spectrum(
    azimuth: ArrayLike,
    power: ArrayLike,
    *,
    sources: ArrayLike | None = None,
    decibels: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Power against azimuth in degrees.

    Parameters
    ----------
    sources
        Azimuths to mark.
    decibels
        Whether to show power in dB relative to its peak, down to −40.
    style
        Passed to ``Axes.plot``.
    """
    ax = ax or plt.gca()
    values, unit = _power_scale(power, decibels)
    ax.plot(_filled(azimuth), values, label=_literal(label), **style)
    for source in _filled([] if sources is None else sources).ravel():
        ax.axvline(source, color="0.6", linestyle=":", linewidth=1, zorder=0)
    ax.margins(x=0)
    return _finish(ax, "azimuth (degrees)", unit)


def spectrum_2d(
    azimuth: ArrayLike,
    elevation: ArrayLike,
    power: ArrayLike,
    *,
    sources: tuple[ArrayLike, ArrayLike] | None = None,
    decibels: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Power over the grid ``np.meshgrid(azimuth, elevation)``, in degrees, flattened or not.

    ``sources`` is a pair (azimuths, elevations) to mark, and ``decibels`` is as for `spectrum`.
    """
    ax = ax or plt.gca()
    values, unit = _power_scale(power, decibels)
    shape = np.size(elevation), np.size(azimuth)
    if values.shape not in (shape, (shape[0] * shape[1],)):
        raise ValueError(f"power must have shape {shape}, flattened or not, not {values.shape}")
    if np.ma.is_masked(azimuth) or np.ma.is_masked(elevation):
        raise ValueError("azimuth and elevation must have no masked entries: mask power instead")
    mesh = ax.pcolormesh(_filled(azimuth), _filled(elevation), values.reshape(shape))
    ax.figure.colorbar(mesh, ax=ax, label=unit)
    if sources is not None:
        marks = _filled(sources[0]), _filled(sources[1])
        ax.scatter(*marks, s=120, facecolors="none", edgecolors="red", label="sources")
    return _finish(ax, "azimuth (degrees)", "elevation (degrees)")


def convergence(
    costs: ArrayLike,
    *,
    best: float | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The cost after each step, above ``best`` (by default its least), on a logarithmic scale."""
    ax = ax or plt.gca()
    values = _filled(costs).astype(float)
    excess = values - (np.nanmin(values) if best is None else float(best))
    ax.semilogy(np.where(excess > 0, excess, np.nan), label=_literal(label), **style)
    return _finish(ax, "step", "excess cost (nats)")


def blocks(
    mean: ArrayLike,
    variance: ArrayLike,
    size: int | Sequence[int],
    *,
    truth: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One snapshot's posterior, with bars of two standard deviations and every other block shaded.

    ``size`` is that of every block, or of each. Of complex amplitudes it shows the real part.
    """
    ax = ax or plt.gca()
    values, is_complex = _filled(mean).real, np.iscomplexobj(mean)
    if values.ndim != 1:
        raise ValueError(f"mean must have shape (atoms,), for one snapshot, not {values.shape}")
    atoms = np.arange(len(values))
    ends = np.cumsum(np.resize(size, len(values)))
    for start, end in zip(ends[::2], ends[1::2], strict=False):
        if start >= len(values):
            break
        ax.axvspan(start - 0.5, end - 0.5, color="0.94", zorder=0)
    if truth is not None:
        ax.step(atoms, _filled(truth).real, where="mid", color="0.3", linewidth=1, label="truth")
    bars = 2 * np.sqrt(_filled(variance) / (2 if is_complex else 1))
    ax.errorbar(atoms, values, bars, fmt=".", markersize=3, label="posterior mean ± 2 s.d.")
    ax.margins(x=0)
    return _finish(ax, "atom", "amplitude, real part" if is_complex else "amplitude")


def error_curve(
    x: ArrayLike,
    errors: ArrayLike,
    *,
    xlabel: str = "SNR (dB)",
    ylabel: str = "RMSE (degrees)",
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The root mean square of ``errors`` at each ``x``, with a 95% band, on a logarithmic scale.

    ``errors`` has shape (points, trials), and any further axes count as parts of a trial. A trial
    with a NaN, infinite or masked part has failed. It is left out, and the point is labelled with
    the share that failed; where all did, that label is at the top of the axes.
    """
    ax = ax or plt.gca()
    squares = np.abs(_filled(errors)).astype(float) ** 2
    if squares.ndim < 2 or len(squares) != np.size(x):
        raise ValueError(f"errors must have shape ({np.size(x)}, trials), not {squares.shape}")
    trials = np.ma.masked_invalid(squares.reshape(*squares.shape[:2], -1).mean(axis=2))
    mean, deviation = _filled(trials.mean(axis=1)), _filled(trials.std(axis=1))
    # The band is normal in the logarithm of the mean, so that it stays positive.
    width = np.exp(1.96 * deviation / np.where(mean > 0, mean, 1) / trials.count(axis=1) ** 0.5)
    x = _filled(x)
    (line,) = ax.semilogy(x, np.sqrt(mean), label=_literal(label), **{"marker": ".", **style})
    band = np.sqrt(mean / width), np.sqrt(mean * width)
    ax.fill_between(x, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    _label_failures(ax, line, np.ma.getmaskarray(trials).mean(axis=1))
    return _finish(ax, xlabel, ylabel)


def _label_failures(ax: Axes, line: Line2D, shares: np.ndarray) -> None:
    """Write the share of trials that failed beside each point of the line that has any."""
    for (x, y), share in zip(np.asarray(line.get_xydata()), shares, strict=True):
        if share == 0 or np.isnan(x):
            continue
        # A point with no place on a logarithmic axis is labelled under the top edge, where each
        # curve has a row of its own. The limits of the axes would otherwise ignore its x.
        placed = y > 0
        ax.update_datalim([(x, 1)], updatey=False)
        ax.annotate(
            f"{100 * share:.3g}% failed",
            (x, y if placed else 1),
            xycoords=("data", "data" if placed else "axes fraction"),
            xytext=(0, 5 if placed else -10 * len(ax.lines)),
            textcoords="offset points",
            horizontalalignment="center",
            fontsize="x-small",
            color=line.get_color(),
        )
    ax.autoscale_view()


def _filled(values: ArrayLike) -> np.ndarray:
    """``values`` as an array, with NaN for the masked entries of an array or a list of arrays."""
    array: np.ma.MaskedArray = np.ma.asarray(values)
    return np.where(array.mask, np.nan, array.data) if array.mask.any() else np.asarray(array)


def _power_scale(power: ArrayLike, decibels: bool) -> tuple[np.ndarray, str]:
    values = _filled(power).astype(float)
    if not decibels:
        return values, "power (source units²)"
    relative = values / (np.nanmax(values) or 1)
    return 10 * np.log10(np.maximum(relative, 10 ** (-_FLOOR_DB / 10))), "power (dB below peak)"


def _literal(text: str | None) -> str | None:
    """Text that matplotlib neither parses as mathematics nor hides from the legend."""
    if text is None:
        return None
    text = str(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _finish(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=_literal(xlabel), ylabel=_literal(ylabel))
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
